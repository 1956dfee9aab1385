"""Install trimtab outside the checkout, with no extras, and use it: from a wheel, then from a git URL.

    python scripts/check_install.py

It needs a package index, and checks the committed state of the repository.
"""

import json
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TINY = ["--steps", "1", "--compile", "off"]
NEEDS = [
    ("mujoco", ["train", "HalfCheetah-v5"]),
    ("box2d", ["train", "LunarLander-v3"]),
    ("atari", ["train", "ALE/Pong-v5"]),
    ("ray", ["train", "CartPole-v1", "--workers", "2", "--backend", "ray", *TINY]),
    ("tensorboard", ["train", "CartPole-v1", "--set", 'writers=["tensorboard"]', *TINY]),
    ("offline", ["train", "--algo", "bc", "--dataset", "some/data-v0"]),
    ("onnx", ["export", "wheel", "--onnx", "policy.onnx"]),
    ("video", ["watch", "wheel", "--out", "agent.gif"]),
    ("report", ["report", "wheel", "--out", "report.html"]),
    ("search", ["sweep", str(ROOT / "examples/search_cartpole.toml"), "--out", "search"]),
    ("execution", ["execution", "bars", "bars.csv"]),
]


def main():
    with tempfile.TemporaryDirectory() as scratch:
        venv.create(Path(scratch, "venv"), with_pip=True)
        scripts = Path(scratch, "venv", "Scripts" if sys.platform == "win32" else "bin")

        def run(program, *arguments, check=True):
            result = subprocess.run(
                [scripts / program, *arguments], cwd=scratch, capture_output=True, text=True
            )
            if check and result.returncode:
                sys.exit(f"{program} {' '.join(map(str, arguments))} failed:\n{result.stderr}")
            return result

        url = f"git+{ROOT.as_uri()}"
        run("pip", "wheel", "--no-deps", url)
        wheel = next(Path(scratch).glob("trimtab-*-py3-none-any.whl"))
        for name, source in (("wheel", wheel), ("git", url)):
            run("pip", "uninstall", "-y", "trimtab")
            run("pip", "install", "-c", ROOT / "constraints.txt", source)
            run("trimtab", "train", "CartPole-v1", "--preset", "--steps", "30000", "--out", name)
            mean_return = json.loads(run("trimtab", "eval", name, "--json").stdout)["mean_return"]
            assert mean_return > 200, mean_return
            print(f"From {name}: trained to {mean_return:.0f}.")

        Path(scratch, "bars.csv").write_text("time,open,high,low,close,volume\n")
        for extra, arguments in NEEDS:
            result = run("trimtab", *arguments, check=False)
            named = result.returncode and f"[{extra}]" in result.stderr and "Traceback" not in result.stderr
            assert named, f"trimtab {' '.join(arguments)} should name the '{extra}' extra:\n{result.stderr}"
            print(f"Names the '{extra}' extra.")


if __name__ == "__main__":
    main()
