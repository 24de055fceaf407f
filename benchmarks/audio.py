"""Audio: accuracy on spoken digits, speed against hmmlearn and librosa, and the whole protocol.

python -m benchmarks.audio [digits] [speed] [protocol] [choices] [hour]
"""

import json
import subprocess
import sys
import tempfile
import time
import wave
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from hmmlearn.hmm import GMMHMM
from threadpoolctl import threadpool_limits

from benchmarks.timing import get_data_directory, measure_core_seconds, report_result
from voxmill import audio
from voxmill.cluster.clients import local_cluster
from voxmill.kernels.audio.decoding import DecodingGraph, decode_frames
from voxmill.kernels.audio.gmmhmm import PRIORS, FastGMMHMM
from voxmill.kernels.audio.mfcc import compute_mfcc
from voxmill.kernels.audio.training import initialise_hmm, train_hmm
from voxmill.kernels.synthetic.tooth_brushing import RATE_HZ, simulate_session
from voxmill.storage.audio.audio_files import write_wav
from voxmill.storage.audio.intervals import Interval
from voxmill.storage.audio.label_tracks import read_labels, write_labels

DIGITS_RATE_HZ = 8000
# The defaults were chosen on takes 0 to 9.
UNSEEN_TAKES = range(10, 20)


def join_digits(
    clips: Path,
    directory: Path,
    takes: Sequence[int],
    clips_per_recording: int = 50,
    gap_s: float = 0,
) -> Path:
    """Write each speaker's clips, shuffled and joined, with low-level noise in any gaps."""
    rng, rows = np.random.default_rng(0), ["file,user,labels"]
    for speaker in sorted({path.stem.split("_")[1] for path in clips.glob("*.wav")}):
        names = [f"{digit}_{speaker}_{take}.wav" for digit in range(10) for take in takes]
        for part, selected in enumerate(rng.permutation(names).reshape(-1, clips_per_recording)):
            chunks, intervals = [], []
            for name in selected:
                with wave.open(str(clips / name)) as file:
                    clip = np.frombuffer(file.readframes(file.getnframes()), np.int16)
                start = sum(map(len, chunks)) / DIGITS_RATE_HZ
                intervals.append(Interval(start, start + len(clip) / DIGITS_RATE_HZ, name[0]))
                gap = round(gap_s * rng.uniform(0.5, 1.5) * DIGITS_RATE_HZ)
                chunks += [clip, rng.normal(0, 20, gap).astype(np.int16)]
            write_wav(directory / f"{speaker}-{part}.wav", np.concatenate(chunks), DIGITS_RATE_HZ)
            write_labels(directory / f"{speaker}-{part}.txt", intervals)
            rows.append(f"{speaker}-{part}.wav,{speaker},{speaker}-{part}.txt")
    (directory / "digits.csv").write_text("\n".join(rows))
    return directory / "digits.csv"


def compute_clip_accuracy(directory: Path, predictions: Path) -> float:
    """Return the percentage of clips whose written label is correct for most of their duration."""
    is_correct = []
    for track in directory.glob("*.txt"):
        predicted = read_labels(predictions / track.name)
        for clip in read_labels(track):
            matches = [interval for interval in predicted if interval.label == clip.label]
            overlaps_s = [
                min(item.end_s, clip.end_s) - max(item.start_s, clip.start_s) for item in matches
            ]
            is_correct.append(2 * np.maximum(overlaps_s, 0).sum() > clip.end_s - clip.start_s)
    return 100 * float(np.mean(is_correct))


def measure_digits(scratch: Path) -> None:
    unadapted = audio.Recipe(recogniser=audio.Recogniser(adaptation_passes=0))
    with local_cluster() as client:
        for label, gap_s, recipe, target in [
            ("joined", 0, audio.Recipe(), 93),
            ("with noisy gaps", 0.3, audio.Recipe(), 0),
            ("joined, not adapted", 0, unadapted, 0),
        ]:
            directory = scratch / label
            table = join_digits(
                get_data_directory() / "audio/digits", directory, UNSEEN_TAKES, gap_s=gap_s
            )
            audio.evaluate(
                table, directory / "out", recipe, client=client, store=directory / "store"
            )
            percent = compute_clip_accuracy(directory, directory / "out/predictions")
            report_result(
                f"Digits of a new speaker, {label}", percent, "% of clips", minimum=target
            )
        for clips_per_recording in (50, 10):
            directory = scratch / f"alone-{clips_per_recording}"
            table = join_digits(
                get_data_directory() / "audio/digits", directory, UNSEEN_TAKES, clips_per_recording
            )
            _predict_without_users(table, client=client, store=directory / "store")
            percent = compute_clip_accuracy(directory, directory / "out")
            report_result(
                f"Digits, adapting to {clips_per_recording} clips at a time", percent, "% of clips"
            )


def _predict_without_users(table: Path, **options: Any) -> None:
    """Leave one speaker out, and do not tell `predict` which recordings belong together."""
    directory, rows = table.parent, table.read_text().splitlines()
    for speaker in {row.split(",")[1] for row in rows[1:]}:
        table.write_text("\n".join(row for row in rows if f",{speaker}," not in row))
        audio.train(table, directory / "model", **options)
        held_out = list(directory.glob(f"{speaker}-*.wav"))
        audio.predict(held_out, directory / "model", directory / "out", **options)


def measure_speed(_scratch: Path) -> None:
    import librosa

    signal = np.concatenate([simulate_session(user, 0).samples for user in range(5)]).astype(
        np.float32
    )
    config = audio.Mfcc()

    def run_librosa(fft_size: int) -> None:
        static = librosa.feature.mfcc(
            y=signal,
            sr=RATE_HZ,
            n_mfcc=config.cepstra + 1,
            n_mels=config.bands,
            n_fft=fft_size,
            win_length=config.window,
            hop_length=config.hop,
            center=False,
        )
        librosa.feature.delta(librosa.feature.delta(static, width=5), width=5)

    with threadpool_limits(1):
        voxmill_s = measure_core_seconds(lambda: compute_mfcc([signal]), 5)
        reference_s = min(
            measure_core_seconds(lambda n=n: run_librosa(n), 5) for n in (config.window, 1024)
        )
        report_result("MFCC on one core", len(signal) / RATE_HZ / voxmill_s, "x real time")
        report_result("MFCC against librosa", reference_s / voxmill_s, "x", minimum=1)
        frames = compute_mfcc([signal])[0]
        frames = (frames - frames.mean(axis=0)) / frames.std(axis=0)
        _compare_with_hmmlearn(frames, "brushing", 200, is_event=False)
        _compare_with_hmmlearn(frames[:1700], "word", 17, is_event=True)


def _compare_with_hmmlearn(frames: np.ndarray, label: str, length: int, is_event: bool) -> None:
    """Time training and decoding from the same initial model, without hmmlearn's k-means."""

    class ReferenceHmm(GMMHMM):
        of = classmethod(FastGMMHMM.of.__func__)

        def _init(self, *_: object) -> None: ...

    config = audio.Recogniser()
    segments = np.array_split(frames, len(frames) // length)
    lengths = np.array([len(segment) for segment in segments])
    initial = initialise_hmm(frames, lengths, is_event, config)
    options = {"n_iter": config.iterations, "tol": -np.inf, **PRIORS}
    voxmill_s = measure_core_seconds(lambda: train_hmm(segments, is_event, config))
    reference_s = measure_core_seconds(
        lambda: ReferenceHmm.of(initial, **options).fit(frames, lengths), 2
    )
    size = "{} states x {}".format(*initial.weights.shape)
    report_result(
        f"Training a {label} HMM ({size}) against hmmlearn",
        reference_s / voxmill_s,
        "x",
        minimum=10,
    )

    hmms = [train_hmm(segments[first::7], is_event, config) for first in range(7)]
    parts = ("weights", "means", "variances")
    joined = {name: np.concatenate([getattr(hmm, name) for hmm in hmms]) for name in parts}
    uniform = np.full((len(joined["weights"]),) * 2, 1 / len(joined["weights"]))
    reference = ReferenceHmm.of(replace(initial, start=uniform[0], transitions=uniform, **joined))
    voxmill_s = measure_core_seconds(
        lambda: decode_frames(frames, [DecodingGraph(hmms, [20] * len(hmms))]), 5
    )
    reference_s = measure_core_seconds(lambda: reference.decode(frames))
    report_result(
        f"Decoding with 7 {label} HMMs against hmmlearn", reference_s / voxmill_s, "x", minimum=10
    )


def measure_protocol(scratch: Path) -> None:
    table = _get_synthetic_table(scratch)
    seconds, peak = _run_command(scratch, "evaluate", table, "--out", scratch / "out")
    report_result("Whole protocol, 94 synthetic sessions", seconds, "s", maximum=300)
    report_result("  peak memory of all processes", peak, "MB")
    _show_metrics(scratch / "out")
    report_result(
        "  again, from the store",
        _run_command(scratch, "evaluate", table, "--out", "again")[0],
        "s",
    )


def measure_inner_folds(scratch: Path) -> None:
    """Compare regressions on in-sample and on out-of-fold decodings."""
    for inner in (0, 3):
        command_line = [
            "evaluate",
            _get_synthetic_table(scratch),
            "--out",
            "c",
            "--folds",
            3,
            "--inner-folds",
            inner,
        ]
        report_result(
            f"3 folds with {inner} inner folds, synthetic",
            _run_command(scratch, *command_line)[0],
            "s",
        )
        _show_metrics(scratch / "c")


def measure_long_recording(scratch: Path) -> None:
    seconds, _ = _run_command(scratch, "train", _get_synthetic_table(scratch), "--out", "model")
    report_result("Training on 94 synthetic sessions", seconds, "s")
    session = simulate_session(user=20, take=0).samples
    for minutes in (1, 60):
        write_wav(scratch / "long.wav", np.resize(session, minutes * 60 * RATE_HZ), RATE_HZ)
        seconds, peak = _run_command(
            scratch, "predict", "long.wav", "--model", "model", "--out", "p"
        )
        report_result(f"Predicting {minutes} min of sound", seconds, "s")
        report_result("  peak memory of all processes", peak, "MB")


def _get_synthetic_table(scratch: Path) -> Path:
    table = scratch / "sessions/synthetic.csv"
    if not table.exists():
        audio.simulate(table.parent, store=scratch / "simulation-store")
    return table


def _run_command(scratch: Path, *arguments: object) -> tuple[float, float]:
    """Return a command's duration in seconds, and its processes' peak resident memory in MB."""
    command_line = [sys.executable, "-m", "voxmill", "audio", *map(str, arguments)]
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(command_line, cwd=scratch, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            processes = [process, *process.children(recursive=True)]
            peak = max(peak, sum(item.memory_info().rss for item in processes))
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{' '.join(command_line)} failed")
    return time.perf_counter() - start, peak / 1e6


def _show_metrics(out: Path) -> None:
    metrics = json.loads((out / "metrics.json").read_text())
    for name, accuracy in metrics["recognition"].items():
        report_result(f"  {name}, synthetic", accuracy["frames_right_percent"], "% of frames")
        report_result("    not adapted", accuracy["unadapted_frames_right_percent"], "% of frames")
    for name, ratios in metrics["error_ratio_percent"].items():
        text = ", ".join(f"{method} {ratio:.1f}" for method, ratio in ratios.items())
        print(f"  {name} error ratio in %, synthetic: {text}")


def main(names: Sequence[str] = ("digits", "speed", "protocol", "hour")) -> None:
    parts = {
        "digits": measure_digits,
        "speed": measure_speed,
        "protocol": measure_protocol,
        "choices": measure_inner_folds,
        "hour": measure_long_recording,
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main(sys.argv[1:]) if sys.argv[1:] else main()
