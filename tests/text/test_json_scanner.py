import pytest

from dragoman.text.json_scanner import JsonScanner

VALUE = '{ "a } b": [1,\n {"c": "\\" ] \\\\"} ]\t}'


@pytest.mark.parametrize("split_offset", range(len(VALUE)))
def test_value_end_is_found_for_any_chunk_boundary(split_offset):
    scanner = JsonScanner()
    assert scanner.find_value_end(VALUE[:split_offset]) is None
    assert scanner.find_value_end(VALUE[split_offset:] + " {}") == len(VALUE) - split_offset


@pytest.mark.parametrize("split_offset", range(len(VALUE)))
def test_whitespace_is_removed_only_outside_strings(split_offset):
    scanner = JsonScanner()
    chunks = VALUE[:split_offset], VALUE[split_offset:]
    assert "".join(map(scanner.remove_whitespace, chunks)) == '{"a } b":[1,{"c":"\\" ] \\\\"}]}'
