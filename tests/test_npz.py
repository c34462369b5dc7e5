"""`.npz` files as NumPy writes them, and the validation of calibration data."""

import numpy as np
import pytest

from support import make_random_array, parse_model, run_command
from verifying import save_model, verify

pytestmark = pytest.mark.every_runtime
WEIGHT = make_random_array(64, 64)


def build_linear(batch="N"):
    return parse_model(
        f"g(float[{batch},64] x) => (float[{batch},64] y) {{ y = MatMul(x, w) }}", w=WEIGHT
    )


def expect_arrays(directory, model, **arrays):
    np.savez(directory / "data.npz", **arrays)
    return verify(save_model(model, directory), "--expect", directory / "data.npz")


def calibrate(directory, model, data, mode="--static"):
    return run_command("quantize", mode, save_model(model, directory), "--calibration", data)


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", "<i8"])
def test_byte_order_and_dtype_are_converted(tmp_path, dtype):
    x = np.asfortranarray((make_random_array(3, 64) * 100).astype(dtype))
    assert expect_arrays(tmp_path, build_linear(), x=x, y=(x @ WEIGHT).astype(">f4"))["passed"]


@pytest.mark.parametrize("dtype", ["<U4", ">U4", "S4"])
def test_string_inputs_and_outputs(tmp_path, dtype):
    model = parse_model(
        "g(string[N] s) => (float[N] y, string[N] t) { y = Cast<to=1>(s) t = Identity(s) }"
    )
    strings = np.array(["1", "2.5"], dtype)
    assert expect_arrays(tmp_path, model, s=strings, y=[1, 2.5], t=strings)["passed"]
    assert not expect_arrays(tmp_path, model, s=strings, y=[1, 2.5], t=strings[::-1])["passed"]


def test_unsupported_array_is_an_error_only_if_used(tmp_path):
    x, objects = make_random_array(2, 64), np.array([{}, None])
    assert expect_arrays(tmp_path, build_linear(), x=x, y=x @ WEIGHT, extra=objects)["passed"]
    np.savez(tmp_path / "data.npz", x=objects)
    process = run_command("verify", tmp_path / "changed.onnx", "--expect", tmp_path / "data.npz")
    assert process.returncode == 2 and 'data.npz: array "x"' in process.stderr


@pytest.mark.parametrize(
    ("batch", "shape"), [(1, (4, 64)), (2, (8, 64)), (1, (4, 1, 64)), ("N", (4, 3, 64))]
)
def test_stacked_samples_are_split(tmp_path, batch, shape):
    x = make_random_array(*shape)
    result = expect_arrays(tmp_path, build_linear(batch), x=x, y=x @ WEIGHT)
    assert result["passed"] and result["runs"] == [f"data.npz[{index}]" for index in range(4)]
    assert calibrate(tmp_path, build_linear(batch), tmp_path / "data.npz").returncode == 0


def test_overridable_initializer_is_fed(tmp_path):
    text = "g(float[N,4] x, float[1] scale) => (float[N,4] y) { y = Mul(x, scale) }"
    model, x = parse_model(text, scale=np.ones(1, "f")), make_random_array(2, 4)
    assert expect_arrays(tmp_path, model, x=x, scale=[3.0], y=3 * x)["passed"]
    assert expect_arrays(tmp_path, model, x=x, y=x)["passed"]


def test_integer_outside_input_type_is_an_error(tmp_path):
    path = save_model(parse_model("g(int32[N] x) => (int32[N] y) { y = Identity(x) }"), tmp_path)
    np.savez(tmp_path / "data.npz", x=[2**32 + 5], y=[5])
    process = run_command("verify", path, "--expect", tmp_path / "data.npz")
    assert process.returncode == 2 and "4294967301 does not fit" in process.stderr


def test_directory_has_upper_case_extension_and_apple_double_file(tmp_path):
    with open(tmp_path / "A.NPZ", "wb") as file:
        np.savez(file, x=make_random_array(2, 64))
    (tmp_path / "._A.npz").write_bytes(b"\0\5\26\7")
    path = save_model(build_linear(), tmp_path)
    assert verify(path, path, "--inputs", tmp_path)["runs"] == ["A.NPZ"]


@pytest.mark.parametrize("mode", ["--static", "--int4", "--max-error=0.1"])
@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (np.zeros((0, 64)), "empty"),
        (np.where(np.eye(2, 64), np.nan, make_random_array(2, 64)), "not finite"),
        (np.where(np.eye(2, 64), -np.inf, make_random_array(2, 64)), "not finite"),
        (np.full((2, 64), 3.0), "constant"),
    ],
)
def test_uninformative_calibration_data_is_refused(tmp_path, mode, x, cause):
    np.savez(tmp_path / "data.npz", x=x)
    process = calibrate(tmp_path, build_linear(), tmp_path / "data.npz", mode)
    assert process.returncode == 2
    assert all(word in process.stderr for word in ("data.npz", '"x"', cause))


def test_only_data_inputs_must_vary(tmp_path):
    text = "g(float[N,64] x, float[N,64] state) => (float[N,64] y) { m = MatMul(x, w) y = Add(m, state) }"
    varying, zeros = make_random_array(4, 64), np.zeros((4, 64))
    for x, state, status in [(varying, zeros, 0), (zeros, varying, 2)]:
        np.savez(tmp_path / "data.npz", x=x, state=state)
        assert (
            calibrate(tmp_path, parse_model(text, w=WEIGHT), tmp_path / "data.npz").returncode
            == status
        )
