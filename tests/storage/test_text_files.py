import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill.errors import InputError, ParameterError
from voxmill.storage.notes import Note, call_collecting_notes, format_notes
from voxmill.storage.text_files import decode_text

MISDETECTED = pytest.mark.xfail(reason="bytesense prefers another code page", strict=True)
WESTERN_WORDS = ["Müller", "Peña", "Hélène", "Größe", "N·m", "µs", "°C", "€"]


@pytest.mark.parametrize("word", [*WESTERN_WORDS, pytest.param("à", marks=MISDETECTED)])
@pytest.mark.parametrize("rows", [1, 300])
def test_one_western_word_among_numbers(word, rows):
    text = f"BMI,{word}\n" + "".join(f"{n / 7:.3f},{n}\n" for n in range(rows))
    assert decode_text(text.encode("cp1252"), "set.csv") == text


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        ("cp1250", "Dvořák"),
        ("cp1251", "Иванов"),
        ("cp1254", "Doğan"),
        ("cp932", "田中"),
        ("gbk", "张伟"),
        ("cp949", "김민수"),
        ("mac_roman", "Müller"),
        ("cp850", "José"),
    ],
)
def test_a_code_page_that_is_named(monkeypatch, encoding, name):
    monkeypatch.setenv("VOXMILL_CODE_PAGE", encoding)
    text = f"file,user\n1.wav,{name}\n"
    assert (
        decode_text(text.encode(encoding), "set.csv")
        == decode_text(text.encode(), "set.csv")
        == text
    )


@given(
    st.text(st.characters(categories=["L", "N", "P", "S"]), max_size=8),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_unicode_is_never_taken_for_a_code_page(name, encoding):
    text = f"file,user\n1.wav,{name}\n"
    assert call_collecting_notes(decode_text, text.encode(encoding), "set.csv") == (text, [])


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Muñoz", "Chloé", "O\u2019Neil", "Jørgen"]),
        ("cp1251", ["Кузнецов"]),
        ("cp1251", ["участник 7", "Ольга", "Попов"]),
        ("cp932", ["高橋", "伊藤", "鈴木", "中村", "小林", "山本"]),
        ("cp932", ["ブラッシング", "うがい", "休憩"]),
        pytest.param("cp932", ["田中"], marks=MISDETECTED),
        pytest.param("cp932", ["伊藤", "渡辺", "髙橋", "すずき"], marks=MISDETECTED),
    ],
)
@pytest.mark.parametrize("row_count", [4, 500])
def test_code_page_is_detected_and_named_in_a_note(encoding, names, row_count):
    rows = (f"audio/{index}.wav,{names[index % len(names)]}\n" for index in range(row_count))
    text = "file,user\n" + "".join(rows)
    decoded, (note,) = call_collecting_notes(decode_text, text.encode(encoding), "set.csv")
    assert decoded == text
    assert f"decoded as {encoding}" in note.text
    assert "VOXMILL_CODE_PAGE" in note.text


@pytest.mark.parametrize(
    ("encoding", "header"),
    [
        ("cp1252", "Prüfung der Zähne, Größe 2\nZeit [µs];Kraft längs [N];Mx [N·m]"),
        ("cp1252", "Operator: Hélène\nDurée;Fx;Température [°C]"),
        ("cp1251", "Время;Сила;Момент"),
        ("cp932", "力の測定\n時間;力;トルク"),
    ],
)
def test_header_above_many_numbers(encoding, header):
    text = header + "".join(f"\n{index};{index / 7:.4f};{index / 3:.4f}" for index in range(900))
    assert decode_text(text.encode(encoding), "recording.csv") == text


def test_unknown_code_page_is_rejected(monkeypatch):
    monkeypatch.setenv("VOXMILL_CODE_PAGE", "czech")
    with pytest.raises(ParameterError, match=r"VOXMILL_CODE_PAGE .* 'czech'"):
        decode_text(b"file\n", "set.csv")


def test_note_shared_by_many_files_is_one_line():
    notes = [Note(f"{index}.csv", "shared") for index in range(9)] + [Note("a.csv", "own")] * 2
    assert format_notes(notes) == ["0.csv and 8 other files: shared", "a.csv: own"]


def test_binary_file_is_refused():
    with pytest.raises(InputError, match=r"set\.csv: not a text file"):
        decode_text(bytes(range(256)) * 4, "set.csv")
