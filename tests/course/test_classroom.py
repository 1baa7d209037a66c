import nbformat

from promptlab.cli import main
from promptlab.course.notebooks import find_assignments, find_notebooks

COPIES = {path: path.name for path in find_notebooks()} | {
    path: f"assignments/{path.name}" for path in find_assignments()
}


def test_init_keeps_a_students_work_and_can_leave_out_the_solutions(tmp_path):
    student_copy = tmp_path / "01_controlpe_distill.ipynb"
    student_copy.write_text("my work", encoding="utf-8")
    assert main(["init", str(tmp_path), "--no-solutions"]) == 0
    assert student_copy.read_text(encoding="utf-8") == "my work"
    for original, name in list(COPIES.items())[2:]:
        before, after = (nbformat.read(path, 4) for path in (original, tmp_path / name))
        nbformat.validate(after)
        assert "Solution" in str(before) and "Solution" not in str(after)
        assert [c for c in before.cells if c.cell_type == "code"] == [c for c in after.cells if c.cell_type == "code"]


def test_init_can_replace_each_stub_by_its_solution(tmp_path):
    assert main(["init", str(tmp_path), "--solved"]) == 0
    for original, name in COPIES.items():
        before, after = (nbformat.read(path, 4) for path in (original, tmp_path / name))
        nbformat.validate(after)
        for stub, cell in zip(before.cells, after.cells, strict=True):
            if "exercise" in stub.metadata.get("tags", []):
                assert "# your code" in stub.source and "# your code" not in cell.source
                assert cell.source.endswith(stub.source.partition("\n\n\n")[2])
                compile(cell.source, name, "exec")
            else:
                assert cell == stub


def test_stamping_twice_leaves_one_badge_and_the_last_url_and_changes_nothing_else(tmp_path):
    main(["init", str(tmp_path)])
    for url in ("git@github.com:first/fork.git", "https://github.com/second/fork/"):
        assert main(["stamp", url, "--folder", str(tmp_path), "--branch", "spring"]) == 0
    for original, name in COPIES.items():
        before, after = (nbformat.read(path, 4) for path in (original, tmp_path / name))
        nbformat.validate(after)
        assert after.cells[0].source.count("Open in Colab") == 1
        assert f"/github/second/fork/blob/spring/{tmp_path.name}/{name})" in after.cells[0].source
        assert 'SOURCE = "git+https://github.com/second/fork@spring"' in after.cells[1].source
        assert after.cells[2:] == before.cells[2:]
    assert main(["stamp", 'https://github.com/a/b"; print(1) #', "--folder", str(tmp_path)]) == 1
