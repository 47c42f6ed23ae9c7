"""The Hugging Face Trainer on a tiny GPT-2."""

import torch
from harness import FEATURES, RANK, end_step, strike
from reporting import CHECKPOINTS, EPOCHS, STEPS_AN_EPOCH, WORLD_SIZE, finish
from transformers import (
    EarlyStoppingCallback,
    GPT2Config,
    GPT2LMHeadModel,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

BATCH, ACCUMULATION, VOCABULARY, LENGTH = 2, 2, 32, 8


def make_dataset(rows, seed):
    tokens = torch.randint(VOCABULARY, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))
    if "data_set" not in FEATURES:
        return [{"input_ids": row, "labels": row} for row in tokens]
    import datasets

    # The Trainer makes another data set without the last column, at its first evaluation.
    columns = {"input_ids": tokens.tolist(), "labels": tokens.tolist(), "unused": ["text"] * rows}
    return datasets.Dataset.from_dict(columns).shuffle(seed=seed)


class Tracker(TrainerCallback):
    """Keeps state that no checkpoint holds."""

    def __init__(self):
        self.loss = self.smoothed = 0.0
        self.evaluations = []

    def on_step_begin(self, args, state, control, **kwargs):
        self.loss = 0.0
        strike(state.global_step, "forward")

    def on_step_end(self, args, state, control, **kwargs):
        self.smoothed = 0.9 * self.smoothed + 0.1 * self.loss
        end_step(state.global_step - 1, self.loss)

    def on_evaluate(self, args, state, control, metrics, **kwargs):
        self.evaluations.append(metrics["eval_loss"])


class TrackedTrainer(Trainer):
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        tracker.loss += loss.item()
        return loss


keeps_best = "data_set" in FEATURES
arguments = TrainingArguments(
    output_dir=str(CHECKPOINTS),
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=EPOCHS,
    per_device_train_batch_size=BATCH,
    gradient_accumulation_steps=ACCUMULATION,
    learning_rate=1e-2,
    warmup_steps=2,
    logging_steps=3,
    eval_strategy="steps",
    eval_steps=4,
    save_steps=4 if keeps_best else 5,
    load_best_model_at_end=keeps_best,
    save_total_limit=2,
    report_to=["tensorboard", "wandb", "mlflow"] if "trackers" in FEATURES else "none",
)
set_seed(0)
config = GPT2Config(
    vocab_size=VOCABULARY, n_positions=LENGTH, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = GPT2LMHeadModel(config)
tracker = Tracker()
trainer = TrackedTrainer(
    model=model,
    args=arguments,
    train_dataset=make_dataset(STEPS_AN_EPOCH * BATCH * ACCUMULATION * WORLD_SIZE, seed=1),
    eval_dataset=make_dataset(8, seed=2),
    callbacks=[tracker, *([EarlyStoppingCallback(2)] if keeps_best else [])],
)
torch.manual_seed(RANK)
output = trainer.train()

untimed = ("step", "epoch", "loss", "grad_norm", "learning_rate", "eval_loss", "total_flos")
finish(
    model,
    mean_loss=output.training_loss,
    best=(trainer.state.best_global_step, trainer.state.best_metric),
    smoothed=tracker.smoothed,
    evaluations=tracker.evaluations,
    history=[{key: entry[key] for key in untimed if key in entry} for entry in trainer.state.log_history],
)
