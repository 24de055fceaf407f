from voxmill.cli.output import print_table


def test_table_in_a_pipe_is_aligned_and_not_wrapped_or_marked_up(capsys):
    long_cell = "word " * 99 + "word"
    print_table([("name", "[bold]:smile:"), ("a", long_cell), (12345678, "b")], indent=2)
    assert capsys.readouterr().out.splitlines() == [
        "  name      [bold]:smile:",
        f"  a         {long_cell}",
        "  12345678  b",
    ]
