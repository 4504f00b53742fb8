"""Compares the logits of `sentiment.py` with those of Hugging Face's own BERT, on the test set.

It compares them at the start, and after training if `--folder` holds a run of `sentiment.py`. It
also needs PyTorch and `transformers`.
"""

import tempfile
from pathlib import Path

import bert
import numpy as np
import sentiment
import torch
import transformers

from ipu_estimator import weights


def their_logits(model: Path, tensors: dict, examples: sentiment.Examples) -> np.ndarray:
    """Runs the pretrained model, with `tensors` in place of its own of those names."""
    network = transformers.BertForSequenceClassification.from_pretrained(model).eval()
    state = network.state_dict()
    for name, value in tensors.items():
        state[name if name in state else f"bert.{name}"].copy_(torch.from_numpy(value))
    with torch.no_grad():
        return np.array([network(torch.from_numpy(x)[None]).logits[0].numpy() for x, _ in examples])


def main() -> None:
    args = sentiment.parse_arguments(__doc__)
    model = sentiment.find_model(args.model)
    train, test = sentiment.read_examples(args.data_dir, model)
    with tempfile.TemporaryDirectory() as folder:
        fresh = sentiment.make_estimator(model, Path(folder), steps=args.steps, frozen=args.frozen)
        ours = sentiment.predict(fresh, test)
        fresh.train(lambda: sentiment.batches(train), steps=1)  # It saves step 0 too.
        first = weights.load(f"{folder}/model.ckpt-0", names=bert.NAMES)
    head = {name: value for name, value in first.items() if name.startswith("classifier")}
    gap = np.abs(ours - their_logits(model, head, test)).max()
    print(f"at the start, the logits of {len(test)} sentences differ by at most {gap:.1e}")

    tuned = sentiment.make_estimator(model, args.folder, steps=args.steps, frozen=args.frozen)
    if tuned.latest_checkpoint():
        theirs = their_logits(model, weights.load(tuned, names=bert.NAMES), test)
        gap = np.abs(sentiment.predict(tuned, test) - theirs).max()
        print(f"after training, they differ by at most {gap:.1e}")


if __name__ == "__main__":
    main()
