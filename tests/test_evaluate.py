"""`evaluate`, against the same figures computed with NumPy, and text as data for other commands."""

import json

import numpy as np
import onnx
import pytest

import onnxforge
from support import (
    FIXTURES,
    create_session,
    make_random_array,
    parse_model,
    quantize,
    run_command,
)
from text_exports import MASK_TOKEN, create_export, write_text, write_tokenizer

TIMINGS = ("tokens_per_second", "decode_tokens_per_second")


def evaluate(*arguments):
    process = run_command("evaluate", "--json", *arguments)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def quantize_beside(path):
    output = path.with_name("small.onnx")
    output.write_bytes(quantize(path, "--int4", "--calibration", "none").data)
    return output


def predict_log_probabilities(path, windows):
    session = onnxforge.create_session(path)
    known = {
        "input_ids": windows,
        "attention_mask": np.ones_like(windows),
        "position_ids": np.broadcast_to(np.arange(windows.shape[1]), windows.shape).copy(),
        "token_type_ids": np.zeros_like(windows),
    }
    for port in session.get_inputs():
        if port.name not in known:
            known[port.name] = np.zeros((len(windows), port.shape[1], 0, port.shape[3]), "f")
    logits = session.run(None, {port.name: known[port.name] for port in session.get_inputs()})[0]
    return logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))


def assert_figures_match(models, predictions, targets):
    for model, predicted in zip(models, predictions, strict=True):
        losses = -np.take_along_axis(predicted, targets[..., None], -1)
        divergences = (np.exp(predictions[0]) * (predictions[0] - predicted)).sum(-1)
        standard_error = divergences.mean(1).std(ddof=1) / np.sqrt(len(targets))
        assert model["perplexity"] == pytest.approx(np.exp(losses.mean()), rel=1e-4)
        assert model["kl_divergence"] == pytest.approx(divergences.mean(), rel=0.01)
        assert model["kl_divergence_standard_error"] == pytest.approx(standard_error, rel=0.02)
        percentile = np.quantile(divergences, 0.99, method="inverted_cdf")
        assert model["kl_divergence_p99"] == pytest.approx(percentile, rel=0.02)
        assert model["top1_agreement"] == pytest.approx(
            (predicted.argmax(-1) == predictions[0].argmax(-1)).mean()
        )


@pytest.mark.parametrize("name", ["smollm2", "gpt2"])
def test_causal_figures_match_numpy(tmp_path, name):
    export, windows = create_export(tmp_path, name), write_text(tmp_path / "a.txt").reshape(-1, 24)
    paths = [export / "model.onnx", quantize_beside(export / "model.onnx")]
    result = evaluate(export, paths[1], "--text", tmp_path / "a.txt", "--window", 24)
    assert (result["task"], result["token_count"]) == ("causal_language_model", 96)
    assert [model["path"] for model in result["models"]] == [str(export), str(paths[1])]
    assert [len(model["continuations"]) for model in result["models"]] == [3, 3]
    predictions = [predict_log_probabilities(path, windows)[:, :-1] for path in paths]
    assert_figures_match(result["models"], predictions, windows[:, 1:])


def test_masked_figures_match_numpy(tmp_path):
    export = create_export(tmp_path, "bert", mask_token="[MASK]")
    windows = write_text(tmp_path / "a.txt").reshape(-1, 24)
    paths, masked = [export / "model.onnx", quantize_beside(export / "model.onnx")], windows.copy()
    masked[:, 2::6] = MASK_TOKEN
    result = evaluate(*paths, "--text", tmp_path / "a.txt", "--window", 24)
    assert result["task"] == "masked_language_model"
    predictions = [predict_log_probabilities(path, masked)[:, 2::6] for path in paths]
    assert_figures_match(result["models"], predictions, windows[:, 2::6])


def save_pooling_model(directory, output, width):
    body = f"e = Gather(table, ids) m = ReduceMean<keepdims=0>(e, axes) {output} = MatMul(m, w)"
    model = parse_model(
        f"g(int64[B,S] ids) => (float[B,{width}] {output}) {{ {body} }}",
        table=make_random_array(128, 256),
        w=make_random_array(256, width),
        axes=[1],
    )
    onnx.save(model, directory / "model.onnx")
    write_tokenizer(directory)
    return [directory / "model.onnx", quantize_beside(directory / "model.onnx")]


def test_embedding_figures_match_numpy(tmp_path):
    paths, lines = save_pooling_model(tmp_path, "y", 32), write_text(tmp_path / "a.txt", 60)
    result = evaluate(*paths, "--text", tmp_path / "a.txt")
    vectors = np.array([onnxforge.create_session(p).run(None, {"ids": lines})[0] for p in paths])
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    neighbors = np.argsort(-vectors @ vectors.transpose(0, 2, 1))[..., 1:11]
    overlap = np.mean([np.isin(a, b).mean() for a, b in zip(*neighbors, strict=True)])
    assert (result["task"], result["models"][1]["perplexity"]) == ("embedding", None)
    assert result["models"][1]["cosine"] == pytest.approx(vectors.prod(0).sum(-1).mean())
    assert result["models"][1]["neighbor_overlap"] == pytest.approx(overlap) and overlap < 1


def test_classifier_agreement_matches_numpy(tmp_path):
    paths, lines = save_pooling_model(tmp_path, "logits", 20), write_text(tmp_path / "a.txt", 60)
    result = evaluate(*paths, "--text", tmp_path / "a.txt")
    a, b = (onnxforge.create_session(p).run(None, {"ids": lines})[0].argmax(-1) for p in paths)
    assert result["task"] == "classifier"
    assert result["models"][1]["top1_agreement"] == pytest.approx((a == b).mean())


def test_encoder_decoder_runs_its_encoder(tmp_path):
    export = create_export(tmp_path, "t5", decoder_start_token_id=0)
    write_text(tmp_path / "a.txt")
    options = ["--int4", "--calibration", tmp_path / "a.txt", "-o", tmp_path / "small"]
    assert run_command("quantize", export, *options).returncode == 0
    result = evaluate(export, tmp_path / "small", "--text", tmp_path / "a.txt")
    assert result["task"] == "encoder_decoder" and 0 < result["models"][1]["kl_divergence"] < 0.1


def test_saved_variants_of_a_text_give_equal_figures(tmp_path):
    export, path = create_export(tmp_path, "smollm2"), tmp_path / "a.txt"
    write_text(path)
    clean, results = path.read_bytes(), []
    for variant in [clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n"), clean.rstrip()]:
        path.write_bytes(variant)
        results.append(evaluate(export, "--text", path)["models"][0] | dict.fromkeys(TIMINGS))
    assert results[0] == results[1] == results[2]


def test_long_text_is_tokenized_as_a_whole(tmp_path):
    paths = save_pooling_model(tmp_path, "logits", 128)
    tokens = write_text(tmp_path / "a.txt", 2000)
    assert evaluate(paths[0], "--text", tmp_path / "a.txt")["token_count"] == tokens.size
    limited = evaluate(paths[0], "--text", tmp_path / "a.txt", "--max-tokens", 200)
    assert limited["token_count"] == 256


@pytest.mark.parametrize(
    ("contents", "model", "options", "message"),
    [
        ("w5 w6".encode("utf-16"), "smollm2", [], "not UTF-8"),
        (b"\n \n", "smollm2", [], "contains no text"),
        (b"w5", "smollm2", [], "too few tokens"),
        (b"w5 w6", "gpt2", ["--window", "99999"], "at most"),
        (b"w5 w6", "gpt2", ["--window", "0"], "at least 2"),
        (b"w5 w6", "vit", [], "takes no token ids"),
        (b"w5 w6", "bert", [FIXTURES / "t5/encoder_model.onnx"], "has shape"),
    ],
)
def test_bad_input_is_named(tmp_path, contents, model, options, message):
    (tmp_path / "a.txt").write_bytes(contents)
    export = create_export(tmp_path, model)
    process = run_command("evaluate", export, *options, "--text", tmp_path / "a.txt")
    assert process.returncode == 2 and message in process.stderr


def test_missing_tokenizer_is_named(tmp_path):
    write_text(tmp_path / "a.txt")
    process = run_command("evaluate", FIXTURES / "gpt2", "--text", tmp_path / "a.txt")
    assert process.returncode == 2 and "tokenizer.json" in process.stderr


def test_python_writes_report_with_escaped_names(tmp_path):
    export, page = create_export(tmp_path, "smollm2"), tmp_path / "a.html"
    small = quantize_beside(export / "model.onnx").rename(export / "<b>.onnx")
    write_text(tmp_path / "a.txt")
    result = onnxforge.evaluate(export, small, text=tmp_path / "a.txt", window=32, report=page)
    assert result.models[0].kl_divergence == 0 < result.models[1].kl_divergence
    assert "perplexity" in str(result)
    assert page.read_text().count("<circle") == 2 and "<b>" not in page.read_text()


def test_verify_takes_text_and_says_when_tokens_are_random(tmp_path):
    model = create_export(tmp_path, "smollm2") / "model.onnx"
    write_text(tmp_path / "a.txt")
    assert "tokens are random" in run_command("verify", model, model).stdout
    process = run_command("verify", model, model, "--inputs", tmp_path / "a.txt")
    assert process.returncode == 0 and "random" not in process.stdout


def test_partial_npz_is_completed_with_positions_after_padding(tmp_path):
    model, ids = FIXTURES / "gpt2/model.onnx", np.arange(10, 22).reshape(2, 6)
    given = {"input_ids": ids, "attention_mask": np.array([[1] * 6, [0, 0, 1, 1, 1, 1]])}
    session = create_session(model)
    caches = [port for port in session.get_inputs() if len(port.shape) == 4]
    feeds = given | {p.name: np.zeros((2, p.shape[1], 0, p.shape[3]), "f") for p in caches}
    feeds["position_ids"] = np.array([range(6), [0, 0, 0, 1, 2, 3]])
    names = [port.name for port in session.get_outputs()]
    np.savez(tmp_path / "a.npz", **given, **dict(zip(names, session.run(None, feeds), strict=True)))
    assert run_command("verify", model, "--expect", tmp_path / "a.npz").returncode == 0
    np.savez(tmp_path / "b.npz", input_ids=ids)
    process = run_command("verify", model, model, "--inputs", tmp_path / "b.npz")
    assert process.returncode == 0 and "derived from the others" in process.stdout
