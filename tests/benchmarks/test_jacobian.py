import re

from benchmarks import jacobian


def test_each_method_learns_and_is_reported(capsys):
    jacobian.main(["--data", "digits", "--seeds", "1", "--epochs", "4"])
    report = capsys.readouterr().out
    for name in jacobian.METHODS:
        row = next(line for line in report.splitlines() if line.startswith(f"| {name} |"))
        clean, _, attacked = map(float, re.findall(r"\| ([\d.]+) \(", row))
        assert clean > 50
        assert attacked < clean
