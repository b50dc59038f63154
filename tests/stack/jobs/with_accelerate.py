import problem
import torch
from accelerate import Accelerator

if __name__ == "__main__":
    accelerator, model, steps = Accelerator(cpu=True), problem.make_model(), []
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), problem.RATE), problem.awkward_loader(shuffle=True)
    )
    for rows in loader:
        optimizer.zero_grad()
        accelerator.backward(problem.loss_of(model, rows))
        optimizer.step()
        steps.append(rows.tolist())
    problem.report(accelerator.process_index, steps, model)
    accelerator.end_training()
