"""Fine-tunes t5-small with Hugging Face's Trainer. It knows nothing of fusedopt."""

import json
import os
import sys
from pathlib import Path

from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainingArguments,
)

MODEL = "google-t5/t5-small"
PAIRS = {
    "The compiler is missing.": "Il manque le compilateur.",
    "The wheel is already built.": "La roue est toute faite.",
    "One step is enough.": "Un seul pas suffit.",
    "Nothing was changed.": "Tout est resté en l'état.",
}
CONFIG = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "zero_optimization": {
        "stage": 2,
        "reduce_bucket_size": "auto",
        "offload_optimizer": {"device": "cpu"},
    },
}

tokenizer = AutoTokenizer.from_pretrained(MODEL)
trainer = Trainer(
    AutoModelForSeq2SeqLM.from_pretrained(MODEL, dropout_rate=0.0),
    TrainingArguments(
        "t5",
        deepspeed=CONFIG,
        use_cpu=True,
        max_steps=4,
        per_device_train_batch_size=len(PAIRS),
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
    ),
    DataCollatorForSeq2Seq(tokenizer),
    [
        tokenizer(f"translate English to French: {english}", text_target=french)
        for english, french in PAIRS.items()
    ],
)
trainer.train()
result = {
    "losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
    "optimizer": type(trainer.deepspeed.basic_optimizer).__name__,
}
Path("result.json").write_text(json.dumps(result))
sys.stdout.flush()
os._exit(0)  # A thread of gloo's that frees a tensor while Python shuts down aborts the process.
