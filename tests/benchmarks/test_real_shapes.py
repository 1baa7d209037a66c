import pytest

from benchmarks.real_shapes import SHAPES, list_models
from promptlab.course.downloads import get_notebook_models
from promptlab.course.notebooks import find_notebooks
from promptlab.experiments.profiles import PROFILES


@pytest.mark.parametrize("profile", [PROFILES["smoke"], PROFILES["gpu"]], ids=lambda profile: profile.name)
def test_every_model_of_the_notebooks_has_a_stand_in(profile):
    expected = {name for notebook in find_notebooks() for name in get_notebook_models(notebook, profile)}
    assert expected <= set(list_models(profile)) <= set(SHAPES)
