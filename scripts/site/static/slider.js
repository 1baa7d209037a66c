// SWEEP, written by build_site.py, is a list of [question, its answers by strength].
const [question, strength, reading, answer] = ["question", "strength", "reading", "answer"].map((id) =>
  document.getElementById(id),
);

function show() {
  const answers = SWEEP[question.selectedIndex][1];
  strength.max = answers.length - 1;
  const row = answers[strength.value];
  reading.textContent = `λ = ${row.short}: ${row.tokens} tokens`;
  answer.textContent = row.answer;
}

question.append(...SWEEP.map(([text]) => new Option(text)));
question.oninput = strength.oninput = show;
show();
