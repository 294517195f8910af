from noisy_sed.labels import find_spelling_conflicts


def test_find_spelling_conflicts_groups_distinct_labels():
    labels = ["rain", "dog bark", "caf\u00e9", "rain", "Dog  Bark", "cafe\u0301", "dogbark", "cafe"]
    assert find_spelling_conflicts(labels) == [["Dog  Bark", "dog bark", "dogbark"], ["cafe\u0301", "caf\u00e9"]]


def test_final_period_and_decimal_zero_are_spelling_conflicts():
    assert find_spelling_conflicts(["1", "1.0", "10", "C", "C#", "dog", "dog."]) == [["1", "1.0"], ["dog", "dog."]]
