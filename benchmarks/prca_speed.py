"""PRCA against unmodified transformers: `compress`, and PPO steps.

python -m benchmarks.prca_speed

Both sides generate freely, as `generate` does, from the same briefly trained adapter, and both leave its encoder
frozen. The reward is a cheap function of the context, so that no generator's time hides the difference.
"""

import copy
import pickle
import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import peers, roofline
from benchmarks.harness import Contender, Options, Workload, run_benchmarks
from benchmarks.real_shapes import has_random_weights
from benchmarks.timing import Row, Run
from promptlab import prca
from promptlab.core import devices
from promptlab.core.files import write_file
from promptlab.evaluation.metrics import contains_phrase
from promptlab.experiments.profiles import get_profile
from promptlab.models.tokenization import truncate_text
from promptlab.prca import PRCA, Example, RewardSettings
from promptlab.prca.processing import Processor
from promptlab.prca.reward import CRITIC_LEARNING_RATE, RewardTrainer

CPU_MODEL = get_profile("cpu").prca.adapter
GPU_MODEL = get_profile("gpu").prca.adapter
DATA = "squad"
SIZES = {  # questions to compress, questions for PPO
    "one": (1, 1),
    "small": (16, 8),
    "large": (160, 80),
    "gpu": (1000, 48),
    "equality": (16, 0),
}
SETTINGS = RewardSettings("ppo")
WINDOW = 512
PRETRAINING_EXAMPLES = 96


def write_inputs(options: Options) -> None:
    """Write the test questions and the adapter's weights. A random model is not trained, to keep its lengths."""
    questions = prca.load_questions(options.data, sizes=(2000, 100, 1000))
    write_file(options.input_directory / "test.pickle", pickle.dumps(prca.validate_examples(questions.test)))
    if not has_random_weights(options.model):
        adapter = PRCA(options.model, copy=False, window=WINDOW, dtype=options.dtype)
        adapter.fit_extraction(prca.validate_examples(questions.train)[:PRETRAINING_EXAMPLES], epochs=1)
        adapter.save(options.input_directory / "adapter")


def load_examples(options: Options, count: int) -> list[Example]:
    return pickle.loads((options.input_directory / "test.pickle").read_bytes())[:count]


def load_adapter(options: Options) -> PRCA:
    if has_random_weights(options.model):
        adapter = PRCA(options.model, copy=False, window=WINDOW, dtype=options.dtype)
        adapter.is_trained = True  # or `compress` would not run the model
        return adapter
    return PRCA.load(options.input_directory / "adapter")


def load_reference(options: Options) -> tuple[peers.ReferenceModel, Processor]:
    """Load the adapter's weights into an unmodified model. The processor builds the same inputs for both sides."""
    adapter = load_adapter(options)
    reference = peers.ReferenceModel(options.model, "float32")
    for name, weight in reference.model.named_parameters():
        weight.copy_(adapter.weights[name])
    return reference, adapter.processor


def encode_examples(processor: Processor, examples: Sequence[Example]) -> list[list[int]]:
    return [item.input_ids for item in processor.prepare_inputs(examples)]


def compute_rewards(examples: Sequence[Example], contexts: Sequence[str]) -> list[float]:
    return [float(contains_phrase(context, example.answers)) for example, context in zip(examples, contexts)]


def summarize_contexts(contexts: list[str], examples: list[Example], processor: Processor, options: Options) -> Row:
    lengths = list(map(len, processor.tokenizer(contexts)["input_ids"]))
    cost = roofline.estimate_generation(options.model, options.dtype, encode_examples(processor, examples), lengths)
    return {"outputs": contexts, "tokens": sum(lengths)} | cost


def prepare_our_compression(options: Options) -> Run:
    adapter = load_adapter(options)
    examples = load_examples(options, SIZES[options.size][0])

    def run() -> Any:
        questions = [example.question for example in examples]
        contexts = adapter.compress(questions, [example.passages for example in examples], SETTINGS.max_tokens)
        return partial(summarize_contexts, contexts, examples, adapter.processor, options)

    return run


def prepare_peer_compression(options: Options, compiled: bool = False) -> Run:
    reference, processor = load_reference(options)
    reference.model.to(devices.DTYPES[options.dtype])
    examples = load_examples(options, SIZES[options.size][0])
    generate = partial(peers.generate_compiled, options=options) if compiled else peers.generate_in_batches
    batch_size = 256 if options.size == "gpu" else 32

    def run() -> Any:
        config = peers.build_generation_config(reference, SETTINGS.max_tokens + 1)
        outputs = generate(reference, encode_examples(processor, examples), config, batch_size)
        texts = map(reference.decode_tokens, outputs)
        contexts = [truncate_text(reference.tokenizer, text, SETTINGS.max_tokens) for text in texts]
        return partial(summarize_contexts, contexts, examples, processor, options)

    return run


def load_batches(options: Options) -> list[list[Example]]:
    examples = load_examples(options, SIZES[options.size][1])
    return [examples[start : start + SETTINGS.batch_size] for start in range(0, len(examples), SETTINGS.batch_size)]


def summarize_steps(mean_lengths: list[float], processor: Processor, options: Options) -> Row:
    """The cost is that of the rollouts, which outweighs that of the decoder's updates."""
    costs = [
        roofline.estimate_generation(
            options.model, options.dtype, encode_examples(processor, examples), [round(length)] * len(examples)
        )
        for examples, length in zip(load_batches(options), mean_lengths)
    ]
    row = {"mean length": round(sum(mean_lengths) / len(mean_lengths))}
    return row | {key: sum(cost[key] for cost in costs) for key in ("flops", "bytes")}


def prepare_our_steps(options: Options) -> Run:
    adapter = load_adapter(options)
    trainer = RewardTrainer(adapter.policy, adapter.processor, SETTINGS)
    batches = load_batches(options)

    def run() -> Any:
        mean_lengths = [
            trainer.run_step(adapter.processor.prepare_inputs(examples), compute_rewards, str(step))["length"]
            for step, examples in enumerate(batches)
        ]
        return partial(summarize_steps, mean_lengths, adapter.processor, options)

    return run


class ReferencePPO:
    """The usual PPO step: `generate`, then separate passes for the policy, the reference policy and the critic."""

    def __init__(self, options: Options, compiled: bool) -> None:
        self.reference, self.processor = load_reference(options)
        self.model = self.reference.model
        self.initial_model = copy.deepcopy(self.model)
        self.autocast = partial(devices.autocast, self.model.device, devices.DTYPES[options.dtype])
        self.config = peers.build_generation_config(self.reference, SETTINGS.max_tokens + 1, do_sample=True, top_k=0)
        self.input_length = WINDOW if compiled else 0
        if compiled:
            peers.enable_static_cache(self.config, options)
        frozen = {*self.model.get_encoder().parameters(), *self.model.get_output_embeddings().parameters()}
        self.weights = [weight.requires_grad_() for weight in self.model.parameters() if weight not in frozen]
        size = self.model.config.hidden_size
        self.critic = nn.Sequential(nn.LayerNorm(size), nn.Linear(size, 128), nn.ReLU(), nn.Linear(128, 1))
        self.critic.to(self.model.device)
        groups = [{"params": self.weights}, {"params": self.critic.parameters(), "lr": CRITIC_LEARNING_RATE}]
        self.optimizer = torch.optim.AdamW(groups, SETTINGS.learning_rate, weight_decay=0.0, fused=True)

    def run_step(self, examples: list[Example]) -> float:
        """Return the episodes' mean length."""
        tokenizer = self.reference.tokenizer
        sequences = encode_examples(self.processor, examples)
        batch = peers.pad_batch(tokenizer, sequences, self.model.device, length=self.input_length)
        with self.autocast():
            token_ids = self.model.generate(**batch, generation_config=self.config)
        is_end = (token_ids[:, 1:] == tokenizer.eos_token_id).long()
        mask = is_end.cumsum(1) - is_end == 0
        inputs = {**batch, "decoder_input_ids": token_ids[:, :-1], "use_cache": False}

        def compute_log_probs(model: nn.Module) -> Tensor:
            with self.autocast():
                return -F.cross_entropy(model(**inputs).logits.mT.float(), token_ids[:, 1:], reduction="none") * mask

        def compute_values() -> Tensor:
            with torch.no_grad(), self.autocast():
                states = self.model(**inputs, output_hidden_states=True).decoder_hidden_states[-1]
            return self.critic(states.float())[..., 0]

        with torch.no_grad():
            old_log_probs = compute_log_probs(self.model)
            rewards = compute_rewards(examples, tokenizer.batch_decode(token_ids, skip_special_tokens=True))
            kl = (old_log_probs - compute_log_probs(self.initial_model)).sum(1)
            targets = prca.distribute_reward(kl.new_tensor(rewards) - SETTINGS.beta * kl, old_log_probs, mask)
            advantages = prca.compute_gae(targets, compute_values(), mask, SETTINGS.gamma, SETTINGS.lam)
            advantages = (advantages - advantages[mask].mean()) / (advantages[mask].std(correction=0) + 1e-6)
        for _ in range(SETTINGS.updates):
            ratio = (compute_log_probs(self.model) - old_log_probs).exp()
            objective = prca.compute_clipped_objective(ratio, advantages, SETTINGS.epsilon)[mask].mean()
            value_loss = (compute_values() - targets)[mask].square().mean()
            self.optimizer.zero_grad()
            (SETTINGS.critic_weight * value_loss - objective).backward()
            nn.utils.clip_grad_norm_(self.weights, 1.0)
            self.optimizer.step()
        return mask.sum(1).float().mean().item()


def prepare_peer_steps(options: Options, compiled: bool = False) -> Run:
    ppo = ReferencePPO(options, compiled)
    batches = load_batches(options)
    return lambda: partial(summarize_steps, list(map(ppo.run_step, batches)), ppo.processor, options)


def list_workloads(options: Options) -> list[Workload]:
    compress_count, episode_count = SIZES[options.size]
    compressing = [
        Contender("promptlab", partial(prepare_our_compression, options), is_peer=False),
        Contender("generate", partial(prepare_peer_compression, options)),
    ]
    stepping = [
        Contender("promptlab", partial(prepare_our_steps, options), is_peer=False),
        Contender("generate, then three passes", partial(prepare_peer_steps, options)),
    ]
    if options.size == "gpu":
        name = "generate, compiled"
        compressing.append(Contender(name, partial(prepare_peer_compression, options, True), compiled=True))
        stepping.append(
            Contender(f"{name}, then three passes", partial(prepare_peer_steps, options, True), compiled=True)
        )
    workloads = [Workload("compress", compress_count, compressing), Workload("PPO", episode_count, stepping)]
    return [workload for workload in workloads if workload.row_count]


if __name__ == "__main__":
    sys.exit(run_benchmarks(["prca"], __doc__))
