"""Top-k and top-p without a sort, against the sorts of `transformers` on the CPU."""

import pytest
import torch
from support import DEVICE, assert_matches, count, program_text
from transformers import TopKLogitsWarper, TopPLogitsWarper


def logits():
    rows = torch.randn(6, 1000) * 3
    rows[1] = rows[1].round()  # many ties, and both zeros
    rows[2, 10:] = -torch.inf
    rows[3] = -rows[3].abs() - 50
    rows[4, 7] = 60
    rows[5] = 0.5
    return rows


def assert_keeps_as_many(actual, wanted, given):
    """Which of equal logits the CPU's sort keeps is left open."""
    actual = actual.cpu()
    assert_matches(actual.sort().values, wanted.sort().values)
    assert ((actual == given) | (actual == -torch.inf)).all()
    assert actual.argmax(-1).equal(given.argmax(-1))


@pytest.mark.parametrize("fewest", [1, 3])
def test_top_p(fewest):
    for p in (0.0, 0.0505, 0.5005, 0.9005, 1.0):
        warper, rows = TopPLogitsWarper(p, min_tokens_to_keep=fewest), logits()
        assert_keeps_as_many(warper(None, rows.to(DEVICE)), warper(None, rows), rows)
    assert count("compiles") == 1


def test_a_setting_for_each_row():
    rows = logits()
    ks, ps = [1, 50, 20, 1000, 5000, 3], [0.9, 0.31, 1.0, 0.7, 0.2, 0.4005]
    wanted = [
        TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, row[None]))[0]
        for row, k, p in zip(rows, ks, ps, strict=True)
    ]
    given = rows.view(2, 3, -1).to(DEVICE)
    settings = {"top_k": torch.tensor(ks).view(2, 3), "top_p": torch.tensor(ps).to(DEVICE)}
    actual = torch.tpu.truncate_logits(given, **settings)
    assert_keeps_as_many(actual.flatten(0, 1), torch.stack(wanted), rows)
    assert "stablehlo.sort" not in program_text(
        lambda: torch.tpu.truncate_logits(given, **settings)
    )


def test_bfloat16_and_nan():
    rows = logits().bfloat16()
    actual = torch.tpu.truncate_logits(rows.to(DEVICE), top_k=40)
    assert_matches(actual, TopKLogitsWarper(40)(None, rows))
    rows = logits()
    rows[0, 3] = torch.nan
    assert_matches(TopPLogitsWarper(0.9)(None, rows.to(DEVICE))[0], rows[0])


@pytest.mark.parametrize("settings", [{"top_k": 0}, {"top_p": 1.5}, {"top_p": torch.nan}], ids=str)
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        torch.tpu.truncate_logits(torch.zeros(2, 3, device=DEVICE), **settings)
