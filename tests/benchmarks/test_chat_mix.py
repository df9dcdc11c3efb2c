from benchmarks import chat_mix


def test_a_third_of_the_replies_go_to_other_rows():
    rows = [{"instruction": str(number), "response": str(number)} for number in range(30)]
    found = chat_mix.swapped(rows, seed=0)
    assert sum(row["instruction"] != row["response"] for row in found) == 10
    assert sorted(row["response"] for row in found) == sorted(row["response"] for row in rows)
