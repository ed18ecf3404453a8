"""Fine-tunes small pretrained models, which are downloaded from the Hugging Face hub."""

import copy
import re
from pathlib import Path

import pytest
import torch

import fusedopt

transformers = pytest.importorskip(
    "transformers", reason="needs the packages in requirements/frameworks.txt"
)

PAIRS = {
    "The wheel is already built.": "La roue est toute faite.",
    "Nothing was changed.": "Tout est resté en l'état.",
}
RECIPES = [
    {"master_weights": True},
    {"master_weights": True, "master_bits": 24},
    {"stochastic_rounding": True},
]


@pytest.fixture(scope="module")
def finetune_t5():
    name = "google-t5/t5-small"
    pretrained = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dropout_rate=0.0)
    batch = transformers.AutoTokenizer.from_pretrained(name)(
        [f"translate English to French: {english}" for english in PAIRS],
        text_target=list(PAIRS.values()),
        padding=True,
        return_tensors="pt",
    )
    batch["labels"][batch["labels"] == pretrained.config.pad_token_id] = -100

    def finetune(dtype, **options):
        """The model computes in float32, as a CPU may have no bf16, so only the storage differs."""
        model = copy.deepcopy(pretrained).bfloat16().float()
        weights = [param.detach().to(dtype) for param in model.parameters()]
        optimizer = fusedopt.AdamW(weights, lr=1e-3, **options)
        losses = []
        for _ in range(6):
            loss = model(**batch).loss
            for weight, grad in zip(weights, torch.autograd.grad(loss, [*model.parameters()])):
                weight.grad = grad.to(dtype)
            optimizer.step()
            for param, weight in zip(model.parameters(), weights):
                param.detach().copy_(weight)
            losses.append(loss.item())
        print(options, *(f"{loss:.4f}" for loss in losses))
        return losses

    return finetune


@pytest.mark.slow
def test_t5_learns_with_8_bit_moments_as_in_float32(finetune_t5):
    exact = finetune_t5(torch.float32)
    fall = exact[0] - exact[-1]
    assert fall > 0.7 * exact[0]
    assert finetune_t5(torch.float32, state_dtype="int8") == pytest.approx(exact, abs=0.01 * fall)
    # These also round the weights that the model sees, which hides the first small updates.
    for options in RECIPES:
        losses = finetune_t5(torch.bfloat16, state_dtype="int8", **options)
        assert losses[-1] == pytest.approx(exact[-1], abs=0.05 * fall), options


@pytest.mark.slow
def test_the_example_finetunes_a_model_by_name(example, capsys):
    finetune = example("finetune", needs="transformers")
    Path("text.txt").write_text("A wheel is built once, and installed often. " * 20, "utf-8-sig")
    small = ["--steps", "2", "--length", "8", "--batch-size", "1", "--lr", "2e-4"]
    arguments = ["distilbert/distilgpt2", "--text", "text.txt", "--output", "tuned", *small]
    finetune.main([*arguments, "--passes", "2", "--state-on-host"])
    printed = capsys.readouterr()
    before, after = map(float, re.search(r"went from (\S+) to (\S+)", printed.out).groups())
    assert after < 0.9 * before
    assert "2/2" in printed.err  # The progress bar.
    assert Path("tuned/model.safetensors").exists()

    with pytest.raises(SystemExit):
        finetune.main(arguments)
    assert "tuned is not empty" in capsys.readouterr().err


@pytest.mark.slow
def test_a_pretrained_models_norms_move_at_a_fine_tuning_rate(example, capsys):
    example("small_updates", needs="transformers").main(["distilbert/distilgpt2", "--steps", "8"])
    figures = re.findall(r"norms moved (-?\d+)%, (\d+)% unchanged", capsys.readouterr().out)
    (exact, _), (plain, _), to_the_nearest, _, lean, lean_to_the_nearest = (
        tuple(map(int, pair)) for pair in figures
    )
    assert to_the_nearest == (0, 100)
    assert plain == pytest.approx(exact, abs=40)  # Few of its weights move in so short a run.
    assert lean[0] == pytest.approx(exact, abs=10)
    assert lean[1] < lean_to_the_nearest[1]
