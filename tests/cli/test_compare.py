def test_prints_verdicts_and_reports_them(cli, project, tmp_path):
    variant = "norm={gradient_method: unit_norm}"
    shown = cli("compare", project / "recipe.yaml", "--seeds", 1, "--variant", variant, "--output_dir", "out")
    assert "4/4 slots alone" in shown.err and "hf-mtl train" in shown.out
    [line] = (line for line in shown.out.splitlines() if line.startswith("mood   norm"))
    assert "test accuracy" in line and line.endswith("no clear difference")
    assert "flatters the winner: slots" in shown.out
    cli("report", "out")
    assert "gradient_method: unit_norm" in (tmp_path / "out" / "report.html").read_text()


def test_a_variant_needs_a_name_and_settings(cli, project):
    assert "a name of its own" in cli("compare", project / "recipe.yaml", "--variant", "mgda", status=2).err
    assert "must map settings" in cli("compare", project / "recipe.yaml", "--variant", "a=mgda", status=2).err
