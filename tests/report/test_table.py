from loaderbench.console import tabulated


def test_columns_line_up_on_the_screen_and_an_empty_one_is_left_out():
    assert tabulated([["犬", "", "5"], ["cat", "", "1,200"]], right=[2]) == ["犬       5", "cat  1,200"]


def test_users_text_stays_text_on_one_line():
    cell = "[bold]a[/nothing] :dog: " + "long " * 100
    assert tabulated([[cell, "\x1b[2J\nb"]]) == [f"{cell}  ?[2J b"]
