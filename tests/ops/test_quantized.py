import pytest
import torch

from rwkv_peft.ops.quantized import WeightFormat
from tests.accuracy import relative_rms

FORMATS = ["int8", "nf4", "fp4", "fp8"]
SHAPES = [(1, 1), (7, 9), (33, 100), (64, 64), (3, 2100), (2800, 384)]


def weight_of(shape, seed=0):
    """Rows of very different sizes, one of them zero."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randn(shape[0], 1, generator=generator).mul(2).exp()
    weight = torch.randn(shape, generator=generator) * sizes
    weight[1:2] = 0
    return weight


def round_trip(name, weight):
    weight_format = WeightFormat(name)
    return weight_format.dequantize(*weight_format.quantize(weight), weight.shape, torch.float32)


@pytest.mark.parametrize("name", ["nf4", "fp4"])
@pytest.mark.parametrize("shape", [(6, 10), (33, 100), (2800, 384)])
def test_4_bit_formats_are_those_of_bitsandbytes(name, shape):
    from bitsandbytes import functional

    weight = weight_of(shape)
    packed, state = functional.quantize_4bit(weight, blocksize=64, quant_type=name)
    expected = functional.dequantize_4bit(packed, state)
    torch.testing.assert_close(round_trip(name, weight), expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_scales_lose_nothing(name, dtype):
    weight = weight_of((33, 100)).to(dtype)
    assert WeightFormat(name).quantize(weight)[1].dtype == (dtype if "4" in name else torch.float32)
    assert torch.equal(round_trip(name, weight), round_trip(name, weight.float()))


@pytest.mark.parametrize("shape", SHAPES)
def test_int8_is_within_half_a_step_of_each_row(shape):
    weight = weight_of(shape)
    steps = weight.abs().amax(1, keepdim=True) / 127
    assert ((round_trip("int8", weight) - weight).abs() <= 0.5001 * steps).all()


@pytest.mark.parametrize(
    ("name", "error"), [("int8", 0.008), ("fp8", 0.026), ("nf4", 0.092), ("fp4", 0.122)]
)
def test_error_on_gaussian_weights(name, error):
    weight = torch.randn(256, 2048, generator=torch.Generator().manual_seed(0))
    assert relative_rms(round_trip(name, weight), weight) == pytest.approx(error, rel=0.08)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", SHAPES)
def test_quantizing_again_changes_nothing(name, shape):
    once = round_trip(name, weight_of(shape))
    torch.testing.assert_close(round_trip(name, once), once, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", FORMATS)
def test_a_zero_matrix_stays_zero(name):
    assert not round_trip(name, torch.zeros(5, 70)).any()


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("shape", [(7, 9), (3, 2100), (80, 128)])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_kernel_equals_the_reference(name, shape, source, device):
    if name == "fp8" and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this card has no fp8")
    # The interpreter truncates to bf16 instead of rounding.
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    packed, scales = WeightFormat(name).quantize(weight_of(shape).to(device, source))
    actual = WeightFormat(name, fused=True).dequantize(packed, scales, shape, dtype)
    assert torch.equal(actual, WeightFormat(name).dequantize(packed, scales, shape, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_the_card_and_the_cpu_quantize_alike(name):
    weight = weight_of((1100, 4096))
    on_card = WeightFormat(name).quantize(weight.cuda())
    for actual, expected in zip(on_card, WeightFormat(name).quantize(weight), strict=True):
        assert torch.equal(actual.cpu().view(torch.uint8), expected.view(torch.uint8))
