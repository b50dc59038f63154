import deepspeed
import problem
import torch
import torch.distributed as dist
from torch.utils.data import DistributedSampler

CONFIG = {
    "train_micro_batch_size_per_gpu": problem.BATCH,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 4096, "allgather_bucket_size": 4096},
}

if __name__ == "__main__":
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled on the spot.
    deepspeed.init_distributed("gloo")
    model, steps = problem.make_model(), []
    optimizer = torch.optim.SGD(model.parameters(), problem.RATE)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]
    for rows in problem.awkward_loader(sampler=DistributedSampler(range(problem.ROWS))):
        engine.backward(problem.loss_of(engine, rows))
        engine.step()
        steps.append(rows.tolist())
    problem.report(dist.get_rank(), steps, model)
    dist.destroy_process_group()
