import pytest

from benchmarks import __main__ as command


def test_a_failed_section_keeps_its_tables_and_the_later_sections(monkeypatch, capsys):
    def broken(settings):
        yield "first table"
        raise ValueError("the cause")

    sections = {"later": lambda settings: [f"rounds {settings.rounds}"], "broken": broken, "unasked": None}
    monkeypatch.setattr(command, "SECTIONS", sections)
    assert command.main(["broken", "later", "--rounds", "3"]) == 1
    out, err = capsys.readouterr()
    assert out.endswith("## broken\n\nfirst table\n\n**This section failed.**\n\n## later\n\nrounds 3\n")
    assert "the cause" in err


def test_an_unknown_section_is_refused_with_the_choices(capsys):
    with pytest.raises(SystemExit):
        command.main(["step"])
    assert "choose from steps," in capsys.readouterr().err


def test_a_smoke_run_prints_ratios_beside_their_targets(shared, capsys):
    assert command.main(["--smoke", "samplers"]) == 0
    rows = [
        line for line in capsys.readouterr().out.splitlines() if line.startswith(("| hf_mtl exp3", "| hf_mtl flad"))
    ]
    assert [row.split(" | ")[2].strip("*").split()[-1] for row in rows] == ["0.9", "0.9"]
