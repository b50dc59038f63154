"""Arguments: the package that Lightning is imported from, and the strategy."""

import importlib
import sys

import problem
import torch

lightning = importlib.import_module(sys.argv[1])


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.steps = problem.make_model(), []
        self.loss = lambda model, rows: problem.loss_of(model, rows)

    def training_step(self, rows):
        self.steps.append(rows.tolist())
        return self.loss(self.model, rows)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), problem.RATE)

    def on_train_end(self):
        problem.report(self.global_rank, self.steps, self)
        print(f"rank {self.global_rank} ends with {self.model[2].bias.item()}")


if __name__ == "__main__":
    learner = Learner()
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[2], max_epochs=2, barebones=True)
    trainer.fit(learner, problem.awkward_loader())
    print(f"fit returns with {learner.model[2].bias.item()}")
