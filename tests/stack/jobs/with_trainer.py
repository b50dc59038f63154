"""The Hugging Face Trainer fine-tunes a pretrained encoder, and must end where a plain loop over its batches ends."""

import copy

import torch
import torch.distributed as dist
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments

MODEL, RATE = "sentence-transformers/all-MiniLM-L6-v2", 0.05
ROWS = [
    {"row": 4 * place + label, "text": f"the {thing} was {verdict}", "label": label % 2}
    for place, thing in enumerate(["film", "soup", "long walk home", "lecture"])
    for label, verdict in enumerate(["dreadful", "wonderful", "a waste of time", "a joy"])
]


class RecordingTrainer(Trainer):
    def compute_loss(self, model, inputs, **_):
        self.batches.append(inputs.pop("rows").tolist())
        return model(**inputs).loss


def main():
    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        ddp_backend="gloo",
        num_train_epochs=1,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        average_tokens_across_devices=False,
        remove_unused_columns=False,
        dataloader_num_workers=1,
        dataloader_multiprocessing_context="spawn",
        save_strategy="no",
        report_to="none",
    )
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(
        MODEL, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0
    )
    reference = copy.deepcopy(model)

    def encode(rows):
        encoded = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
        return {**encoded, "labels": torch.tensor([row["label"] for row in rows])}

    def collator(rows):
        return encode(rows) | {"rows": torch.tensor([row["row"] for row in rows])}

    trainer = RecordingTrainer(model, arguments, collator, ROWS)
    trainer.batches = []
    trainer.train()

    dist.all_gather_object(batches := [None, None], trainer.batches)
    assert sorted(row for of_rank in batches for batch in of_rank for row in batch) == list(range(len(ROWS)))
    optimizer = torch.optim.SGD(reference.parameters(), RATE)
    for step in zip(*batches, strict=True):
        optimizer.zero_grad()
        reference(**encode([ROWS[row] for batch in step for row in batch])).loss.backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=1e-4)
    print(f"rank {dist.get_rank()} has the weights of one process")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
