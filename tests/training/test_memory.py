import re
from pathlib import Path

import pytest
import torch
from torch.profiler import profile

from rwkv_peft.checkpoints.read import ModelFile
from rwkv_peft.errors import UserError
from rwkv_peft.methods.lisa import Lisa
from rwkv_peft.methods.plan import plan_weights
from rwkv_peft.training.activations import Allocations, measure_activations
from rwkv_peft.training.hardware import choose_hardware
from rwkv_peft.training.memory import GIB, explain_out_of_memory, plan_memory
from tests.runs import Job
from tests.stepping import LORA, METHODS, batch_of, make_stepper, settings_for
from tests.tiny import random_tokens, save_tiny, tiny_shape

RELEASED = tiny_shape("6", n_layer=24, n_embd=2048, vocab_size=65536, head_size=64)
LORA_64 = LORA | {"lora_r": 64}


@pytest.fixture
def planned(monkeypatch):
    """Plans for RWKV-6 1.6B on a machine without a GPU."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def plan(**flags):
        flags = {"accelerator": "gpu", "dry_run": True, "ctx_len": 1024, "micro_bsz": 8} | flags
        settings = settings_for("base.pth", **flags)
        model = plan_weights(ModelFile(Path("base.pth"), RELEASED, {}), settings.method)
        batch = settings.run.micro_bsz, settings.data.ctx_len
        return plan_memory(model, settings, choose_hardware(settings, RELEASED), batch)

    return plan


def test_allocations_count_storage_once_and_only_while_it_lives():
    old = torch.empty(100)
    with Allocations() as allocations:
        view = torch.empty(10).add_(old[:10])[2:]
        assert (old + 1).shape == (100,)
        assert (allocations.live, allocations.peak) == (40, 440)
        del view
        assert allocations.live == 0


def profiled_peak(work):
    """As the CPU allocator itself reports it."""
    with profile(profile_memory=True) as profiler:
        work()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(sizes).cumsum(0).max().item()


@pytest.mark.parametrize(("version", "method"), [("6", "lora"), ("7", "state"), ("5.2", "lisa")])
def test_a_few_blocks_on_no_data_predict_a_real_step(tmp_path, version, method):
    path = save_tiny(tmp_path / "base.pth", version, n_layer=6, n_embd=64)
    # LISA is planned for its worst draw, the last layer.
    seed = next(seed for seed in range(100) if Lisa(6, 1, 2).draw(seed, 0) == {5})
    stepper, tuned = make_stepper(path, **METHODS[method], seed=seed)
    tokens = random_tokens(4, 64)
    predicted = measure_activations(tuned.plan.layout_for([5]).skeleton(torch.float32), 4, 64)
    peaks = []
    for tuned.model.recomputed_blocks in (0, 3, 6):
        peaks.append(profiled_peak(lambda: stepper._learn(tokens, tokens, torch.ones(()), None)))
        assert predicted.peak(tuned.model.recomputed_blocks) == pytest.approx(peaks[-1], 0.05)
    assert peaks[0] > 1.5 * peaks[1] > 2 * peaks[2]


@pytest.mark.parametrize("flags", [{}, {"optimizer": "adamw8bit"}, LORA | {"quant": "nf4"}])
def test_predicted_weights_and_state_are_the_real_tensors(tmp_path, flags):
    path = save_tiny(tmp_path / "base.pth", "7", n_embd=64)
    stepper, tuned = make_stepper(path, precision="bf16", **flags)
    tensors = [*stepper.state_dict().values(), *tuned.model.buffers()]
    for parameter in tuned.model.parameters():
        tensors += [parameter, parameter.grad, getattr(parameter, "working", None)]
    storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
    real = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    settings = settings_for(path, precision="bf16", **flags)
    hardware = choose_hardware(settings, tuned.plan.shape)
    usage = plan_memory(tuned.plan, settings, hardware, (1, 8)).workload.usage(0)
    assert usage.frozen + usage.trained == pytest.approx(real, 1e-3)


def test_auto_recomputes_no_more_than_it_must(planned):
    assert planned(**LORA_64, gpu_memory=80).recomputed_blocks == 0
    memory = planned(**LORA_64, gpu_memory=12)
    assert 0 < memory.recomputed_blocks < 24
    one_fewer = sum(memory.workload.usage(memory.recomputed_blocks - 1))
    assert memory.total * 1.05 <= 11.5 * GIB < one_fewer * 1.05


def test_grad_cp_1_spares_the_last_block_only_where_that_is_nearly_free(planned):
    lean = LORA_64 | {"grad_cp": "1"}
    roomy = planned(**lean, gpu_memory=80)
    assert roomy.recomputed_blocks == 23
    assert roomy.total < 1.04 * sum(roomy.workload.usage(24))
    assert planned(**lean, gpu_memory=7).recomputed_blocks == 24
    assert planned(**lean | {"micro_bsz": 1}, gpu_memory=80).recomputed_blocks == 24


def advised_flags(message):
    return dict(re.findall(r"--(\w+) (\w+)", message.partition("With ")[2]))


@pytest.mark.parametrize(
    ("flags", "needed"),
    [
        (LORA_64 | {"gpu_memory": 12, "grad_cp": "0"}, {"grad_cp"}),
        (LORA_64 | {"gpu_memory": 4}, {"quant"}),
        (LORA_64 | {"gpu_memory": 7, "micro_bsz": 32}, {"micro_bsz", "accumulate_grad_batches"}),
        (LORA_64 | {"gpu_memory": 8, "micro_bsz": 1, "ctx_len": 2**17}, {"chunk_ctx"}),
        ({"gpu_memory": 24}, {"optimizer"}),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_flags_that_do(planned, flags, needed):
    with pytest.raises(UserError, match="This run needs about") as refusal:
        planned(**flags)
    advice = advised_flags(str(refusal.value))
    assert needed <= advice.keys()
    typed = {k: int(v) if v.isdigit() and k != "grad_cp" else v for k, v in advice.items()}
    memory = planned(**flags | typed)
    assert memory.total < memory.available
    assert f"should take {memory.total / GIB:.1f} GiB" in str(refusal.value)


def test_running_out_of_memory_names_flags_that_take_less(planned):
    memory = planned(**LORA_64, gpu_memory=80)
    with pytest.raises(UserError, match=r"ran out of memory.*With --grad_cp 1 it"):  # noqa: SIM117
        with explain_out_of_memory(memory):
            raise torch.OutOfMemoryError("CUDA out of memory")


def test_the_documented_extremes_fit(planned):
    assert planned(optimizer="adamw8bit", gpu_memory=24).total < 23.5 * GIB
    million = {"long_context": True, "chunk_ctx": 2048, "ctx_len": 2**20, "micro_bsz": 1}
    assert planned(**LORA_64, **million, gpu_memory=16).total < 15.5 * GIB


def test_only_a_model_too_big_for_the_card_loads_on_the_host(planned):
    sharded = {"strategy": "deepspeed_stage_3", "devices": 32, "micro_bsz": 1}
    assert planned(**sharded, gpu_memory=6).loads_on_host
    assert not planned(**sharded, gpu_memory=16).loads_on_host


def test_a_dry_run_prints_the_prediction(tmp_path, capsys):
    job = Job.make(tmp_path)
    assert job.train("--lora --accelerator gpu --dry_run --gpu_memory 8") == 0
    assert re.search(r"\d GiB predicted of 7\.5 free", capsys.readouterr().out)
    assert not job.folder.exists()


@pytest.mark.gpu
@pytest.mark.parametrize("recomputed", [0, 4])
def test_the_prediction_holds_on_the_card(tmp_path, recomputed):
    path = save_tiny(tmp_path / "base.pth", "6", n_layer=4, n_embd=128, head_size=64)
    flags = LORA | {"lora_r": 16, "lora_dropout": 0.1, "accelerator": "gpu"}
    stepper, tuned = make_stepper(path, **flags, recomputed=recomputed)
    settings, tokens = settings_for(path, **flags), random_tokens(256, 1024)
    hardware = choose_hardware(settings, tuned.plan.shape)
    usage = plan_memory(tuned.plan, settings, hardware, (256, 1024)).workload.usage(recomputed)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    for _ in range(3):
        stepper.step([batch_of(tokens, tokens)], 1e-3, 0.0).read()
    assert usage.work == pytest.approx(torch.cuda.max_memory_reserved() - before, 0.1)
