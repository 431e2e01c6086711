"""Train on 8 short rows until they are memorized, then check that generation reproduces them from their prompts.

    python scripts/overfit.py [CORPUS.jsonl] [--layouts aligned delay] [--backbones mamba2 transformer]

A run passes when greedy generation matches every plan, at least 95% of the codes, and every length within one frame.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import mlx_cot as cot

ROW_COUNT, MAX_FRAMES = 8, 30


def select_short_rows(corpus):
    """Return the first short rows of `corpus` that have a plan and a unique prompt."""
    rows_by_prompt = {}
    for line in Path(corpus).read_bytes().splitlines():
        row = json.loads(line)
        if len(row["speech_tokens"]) <= MAX_FRAMES and (row.get("plan") or {}).get("ok"):
            rows_by_prompt.setdefault(row["prompt"], row)
    if len(rows_by_prompt) < ROW_COUNT:
        raise SystemExit(
            f"{corpus} has {len(rows_by_prompt)} rows with a plan and at most {MAX_FRAMES} frames; expected {ROW_COUNT}"
        )
    return list(rows_by_prompt.values())[:ROW_COUNT]


def run_overfit(rows, directory, layout, backbone, tokenizer, steps, seed=0, cot_mode=None, **options):
    """Train in `directory`, load the checkpoint, and compare its greedy output with `rows`."""
    data = cot.FrameDataset(rows, tokenizer=tokenizer, codec="mimi", aligned=layout == "aligned", cot_mode=cot_mode)
    batches = {"batch_size": ROW_COUNT, "seed": seed}
    cot.Trainer(data, directory, batches=batches, model="tiny", backbone=backbone, steps=steps, **options).run()
    generator = cot.Generator.load(directory, compile=options.get("compile", True))
    matching_plan_count = matching_code_count = code_count = max_length_error = 0
    for index in range(len(data)):
        expected = data.decode(data[index])
        speech = generator(expected.prompt, temperature=0, repetition_penalty=1, max_frames=2 * MAX_FRAMES)
        common_length = min(len(expected.codes), len(speech.codes))
        matching_plan_count += speech.plan == expected.plan
        matching_code_count += int((speech.codes[:common_length] == expected.codes[:common_length]).sum())
        code_count += expected.codes.size
        max_length_error = max(max_length_error, abs(len(speech.codes) - len(expected.codes)))
    passed = matching_plan_count == len(data) and matching_code_count >= 0.95 * code_count and max_length_error <= 1
    return {
        "plans": matching_plan_count,
        "matching_codes": matching_code_count,
        "codes": code_count,
        "max_length_error": max_length_error,
        "passed": passed,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("corpus", nargs="?", default=cot.SAMPLE, help="JSONL with Mimi codes (default: the sample)")
    parser.add_argument("--layouts", nargs="+", choices=["aligned", "delay"], default=["aligned", "delay"])
    parser.add_argument("--backbones", nargs="+", choices=["mamba2", "transformer"], default=["mamba2", "transformer"])
    parser.add_argument("--tokenizer", default="EleutherAI/pythia-70m")
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rows, passed = select_short_rows(arguments.corpus), True
    for layout in arguments.layouts:
        for backbone in arguments.backbones:
            with tempfile.TemporaryDirectory() as directory:
                result = run_overfit(
                    rows, directory, layout, backbone, arguments.tokenizer, arguments.steps, arguments.seed
                )
            print(json.dumps({"layout": layout, "backbone": backbone, **result}), flush=True)
            passed &= result["passed"]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
