import dataclasses
import functools
import stat

import numpy as np
import pandas as pd
import pytest
import torch

from promptlab.core import cache
from promptlab.core.cache import ResultCache, UnidentifiableError, compute_cache_key, compute_digest, find_cache_key


@dataclasses.dataclass
class UserSettings:
    size: int = 1


@pytest.mark.parametrize("value", [lambda: 0, object(), functools.partial(int), UserSettings(), [{"nested": print}]])
def test_an_unidentifiable_value_has_no_key(value):
    with pytest.raises(UnidentifiableError, match="cache_key"):
        compute_cache_key(value)
    assert find_cache_key("data", value) is None


def test_a_function_is_identified_by_its_cache_key():
    def generate():
        pass

    keys = []
    for version in ("v1", "v1", "v2"):
        generate.cache_key = version
        keys.append(compute_cache_key(generate))
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize("convert", [pd.Series, np.array, torch.tensor, set, lambda x: pd.DataFrame({"label": x})])
def test_long_values_that_differ_in_the_middle_have_different_digests(convert):
    values = list(range(5000))
    changed = [*values[:2500], -1, *values[2501:]]
    assert compute_digest(convert(values)) == compute_digest(convert(values)) != compute_digest(convert(changed))


def test_a_tensors_dtype_and_shape_count():
    tensors = [torch.zeros(4), torch.zeros(2, 2), torch.zeros(4, dtype=torch.int32), torch.zeros(8).bfloat16()]
    assert len(set(map(compute_digest, tensors))) == 4


def test_a_file_is_identified_by_its_content(tmp_path):
    for name, content in [("first", b"a"), ("copy", b"a"), ("other", b"b")]:
        (tmp_path / name).write_bytes(content)
    assert compute_digest(tmp_path / "first") == compute_digest(tmp_path / "copy") != compute_digest(tmp_path / "other")


def test_a_change_of_code_changes_keys_and_not_digests(monkeypatch):
    key = compute_cache_key("data")
    digest = compute_digest("data")
    monkeypatch.setattr(cache, "CODE_DIGEST", "other code")
    assert compute_cache_key("data") != key
    assert compute_digest("data") == digest


def test_two_caches_share_a_directory_and_corrupt_lines_are_misses(tmp_path):
    first = ResultCache(tmp_path)
    second = ResultCache(tmp_path)
    for writer, key in [(first, "kept"), (second, "other"), (first, "altered"), (first, "truncated")]:
        writer.add(key, [f"{key} 東京\n"])
    first.file.write_bytes(first.file.read_bytes().replace(b'["altered', b'["changed')[:-9])
    first.add("later", [1])
    assert ResultCache(tmp_path).entries == {"kept": ["kept 東京\n"], "other": ["other 東京\n"], "later": [1]}


def test_only_the_user_can_read_unfinished_work():
    assert stat.S_IMODE(cache.get_unfinished_directory("key").parent.stat().st_mode) == 0o700


def test_a_key_that_is_inherited_or_copied_identifies_nothing():
    class Base:
        cache_key = "v1"

    class Derived(Base):
        pass

    def generate(prompts):
        return prompts

    generate.cache_key = "v1"
    wrapper = functools.wraps(generate)(lambda prompts: generate(prompts)[::-1])
    assert all(map(find_cache_key, [Base, Base(), generate]))
    assert [find_cache_key(value) for value in (Derived, Derived(), wrapper)] == [None] * 3
    wrapper.cache_key = "reversed"
    assert find_cache_key(wrapper) not in (None, find_cache_key(generate))
