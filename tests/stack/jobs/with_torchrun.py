import problem
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

if __name__ == "__main__":
    dist.init_process_group("gloo")
    model, steps = torch.nn.parallel.DistributedDataParallel(problem.make_model()), []
    optimizer = torch.optim.SGD(model.parameters(), problem.RATE)
    for rows in problem.awkward_loader(sampler=DistributedSampler(range(problem.ROWS))):
        optimizer.zero_grad()
        problem.loss_of(model, rows).backward()
        optimizer.step()
        steps.append(rows.tolist())
    problem.report(dist.get_rank(), steps, model)
    dist.destroy_process_group()
