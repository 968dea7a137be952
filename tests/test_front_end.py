"""A voice's text front end: what is said for what is written, and that nothing is lost on the way."""

# ruff: noqa: RUF001

import json
import pickle
import random
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import pytest

import whisper_train
from whisper_train.support.errors import BadSample, UserError
from whisper_train.text.front_end import GAPS, PORTABLE, SPACE, START, TextFrontEnd, Word, fit_to, units_of

unicode_rbnf = pytest.importorskip("unicode_rbnf")
pytest.importorskip("babel")
front = cache(TextFrontEnd.create)

SPELT = [
    ("en", "1,234.05 or -7", "one thousand two hundred thirty-four point zero five or minus seven"),
    ("en", "mp3, 007, ٣٤", "mp three, zero zero seven, thirty-four"),
    ("en", "21st, 5-10 km, 1%", "twenty-first, five to ten kilometers, one percent"),
    ("en", "$5.20, USD 1, $5m", "five dollars twenty cents, one dollar, five million dollars"),
    ("en", "1984, the 1980s", "nineteen eighty-four, the nineteen eighties"),
    ("en", "3/4/2005 at 9:05 pm", "March fourth, two thousand five at nine oh five p m"),
    ("en-GB", "3/4/2005", "the third of April two thousand five"),
    ("en", "No. 5 said no. 5 in all", "number five said no. five in all"),
    ("en", "St. Paul St. is R&D", "saint Paul street is R and D"),
    ("ru", "21 руб., 2 ₽, 1\u00a0000 ₽", "двадцать один рубль, два рубля, одна тысяча рублей"),
    ("ru", "12.03.2024", "двенадцатого марта две тысячи двадцать четвертого года"),
    ("ru", "в 1984 г. и в 1900 году", "в тысяча девятьсот восемьдесят четвертом году и в тысяча девятисотом году"),
    ("ru", "5-й, 2-я, 3-го, 5-ти", "пятый, вторая, третьего, пяти"),
    ("ru", "3,5 кг, 2 мин", "три целых пять десятых килограмма, две минуты"),
    ("de", "am 3. Mai, der 2. Zug", "am dritten Mai, der zweite Zug"),
    ("de", "Es waren 3. Dann 1.000 €", "Es waren drei. Dann eintausend Euro"),
    ("de", "am 1.5. um 14.30 Uhr, 1 Uhr", "am ersten Mai um vierzehn Uhr dreißig, ein Uhr"),
    ("de", "Sein 50. Tag, die 80er", "Sein fünfzigster Tag, die achtziger"),
    ("en", "1.5%-20% at 5 o'clock", "one point five percent to twenty percent at five o'clock"),
    ("zh", "是-5度", "是负五度"),
    ("fr", "1er, 2ème, 14h30", "premier, deuxième, quatorze heures trente"),
    ("es", "2º, 21 km", "segundo, veintiún kilómetros"),
    ("tr", "%50", "yüzde elli"),
    ("fi", "2,5 km", "kaksi pilkku viisi kilometriä"),
    ("zh", "2010-03-12", "二\u3007一\u3007年三月十二日"),
]
GAPPED = [
    ("en", '"Well-made," he said (twice) -- why?!', "hyphen comma space comma dash question"),
    ("en", "one\ntwo\n\nthree; (four)", "space stop colon stop"),
    ("el", "Τι; Ναι\u0387 ναι", "question colon stop"),
    ("hy", "Ինչո\u055eւ այո\u0589", "question stop"),
    ("zh", "你好\uff0c好吗\uff1f好。", "hyphen comma hyphen question stop"),
    ("ar", "نعم، لماذا؟", "comma question"),
    ("hi", "हाँ। नहीं", "stop stop"),
]


def saved(text, encoding="utf-8"):
    Path("list.txt").write_bytes(text.encode(encoding))
    return "list.txt"


def scraps(seed, count):
    choose = random.Random(seed)
    parts = [
        *"0159 .,:-/%$€°'\n?½٣\u2212\u2013\u00a0",
        "12",
        "2024",
        "000",
        "km",
        "st",
        "May",
        "мая",
        "г.",
        "Dr.",
        "年",
    ]
    return ["".join(choose.choices(parts, k=choose.randint(1, 12))) for _ in range(count)]


@pytest.mark.parametrize(("language", "text", "said"), SPELT)
def test_what_is_said(language, text, said):
    assert front(language).spell_out(text) == said


@pytest.mark.parametrize(("language", "text", "gaps"), GAPPED)
def test_marks_fall_into_classes(language, text, gaps):
    assert [word.gap.strip("<>") for word in front(language).words(text)] == gaps.split()


def test_characters_keep_their_spelling():
    texts = [word.text for word in front(None).words("Straße ΟΔΟΣ it\u2019s 'so\u00adft' हिंदी ©")]
    assert texts == ["straße", "οδος", "it's", "soft", "हिंदी", "©"]
    assert front("tr").words("Iİ")[0].units == ("\u0131", "i") and len(front(None).words("한")[0].units) == 3
    assert front("uk").words("5") == front("uk").words("п'ять") and front(None).words(" … ") == []


def test_languages_as_people_type_them():
    assert [front(each).language for each in ("EN", "pt_br", "Russian", "deu")] == ["en", "pt-BR", "ru", "de"]
    with pytest.raises(UserError, match="not a language"):
        front("xx")
    for language, cause in ((None, "give --language"), ("mi", "no rules")):
        assert len(front(language).words("kia ora")) == 2
        with pytest.raises(BadSample, match=f"the number 12, .*{cause}"):
            front(language).words("kia 12")


def test_a_number_that_the_rules_get_wrong_is_not_said_as_another():
    assert front("lt").spell_out("100000") != front("lt").spell_out("100")
    assert "metr" not in front("lt").spell_out("2024 m. ir 2024-03-12")


@pytest.mark.parametrize("language", ["en", "ru", "de", "tr", "zh", "hu", "ar"])
def test_no_digit_survives_and_the_record_reads_the_same(language):
    first = front(language)
    again = pickle.loads(pickle.dumps(TextFrontEnd.of(json.loads(json.dumps(first.record())))))
    assert again == first
    for text in [*scraps(language, 150), "9" * 5000, "0." + "3" * 5000 + " km"]:
        words = first.words(text)
        assert words == again.words(text) and (words or not re.search(r"\d", text)), text
        assert all(word.units and word.gap in GAPS for word in words), text
        assert not any(re.search(r"[\d\s]", unit) or unit in GAPS for word in words for unit in word.units), text


def test_abbreviations_and_numbers_end_no_sentence():
    pieces = front("en").sentences("Dr. J. Lee ran 3.5 km on 12.03.2024, etc. Why?\n\nA title\n\nYes", 500)
    assert [piece[-1].text for piece in pieces] == ["cetera", "why", "title", "yes"]


@pytest.mark.parametrize("max_units", [3, 10, 60])
def test_sentences_lose_nothing(max_units):
    choose = random.Random(max_units)
    parts = ["a", "word", "x" * 150, "你好" * 70, "한글", "12", *" " * 8, ", ", ". ", "-", " - ", "\n\n"]
    for _ in range(20):
        text = "".join(choose.choices(parts, k=40))
        pieces, words = front("en").sentences(text, max_units), front("en").words(text)
        assert all(3 <= len(units_of(piece)) <= max_units and piece[-1].gap != SPACE for piece in pieces)
        cut = [word for piece in pieces for word in piece]
        assert [unit for word in cut for unit in word.units] == [unit for word in words for unit in word.units]
        assert "".join(word.text for word in cut) == "".join(word.text for word in words)


def test_fitting_to_a_voice():
    words, dropped = fit_to(front(None).words("© né — a ®?"), {*"nea", SPACE, "<comma>", "<stop>"})
    assert units_of(words) == [START, "n", "e", "<comma>", "a", "<stop>"] and dropped == {"©", "®"}
    assert fit_to([Word("a", ("a",), "<question>")], "a")[0][0].gap == SPACE


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_lexicon_as_people_save_it(encoding):
    lines = ";;; made up\r\nTWO  T UW1\r\nTWO(2)  T AH0\r\n\r\nx-ray\t0.9\tEH1 K S R EY2\r\n"
    own = TextFrontEnd.create("en", lexicon=saved(lines, encoding))
    assert [" ".join(word.units) for word in own.words("2 X-ray ©")] == ["T UW1", "EH1 K S R EY2", "©"]
    with pytest.raises(BadSample, match="lacks 'three'"):
        own.words("3")


def test_the_users_abbreviations_win():
    own = TextFrontEnd.create("en", abbreviations=saved("# ours\nDr.\tdrive\nW3C = web 3\n= = is\n# = hash\n"))
    assert own.spell_out("Dr. W3C = # Dry") == "drive web three is hash Dry"


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("lexicon", "one,W AH N", "line 1"),
        ("lexicon", "one\tW AH N\tchecked", "line 1, has a column besides"),
        ("lexicon", "W AH N\tone", "has no single word"),
        ("lexicon", "a <stop>", "names a gap"),
        ("lexicon", "\n", "is empty"),
        ("abbreviations", "a=b\nDr. doctor", "line 2"),
        ("abbreviations", "a=b\na=c", "second meaning"),
    ],
)
def test_a_bad_file_is_refused(kind, text, message):
    with pytest.raises(UserError, match=message):
        TextFrontEnd.create(None, **{kind: saved(text)})


def test_the_lexicon_wins_over_the_g2p():
    pytest.importorskip("epitran")
    own = TextFrontEnd.create("es", lexicon=saved("web w e b"), g2p="spa-Latn")
    assert [word.units for word in own.words("web 2")] == [("w", "e", "b"), ("d", "o", "s")]
    with pytest.raises(BadSample, match="cannot read"):
        own.words("мир")
    for code, message in (("spa-latn", "Did you mean spa-Latn"), ("eng-Latn", "does not include")):
        with pytest.raises(UserError, match=message):
            TextFrontEnd.create(None, g2p=code)


def test_a_copy_runs_without_this_package_and_babel():
    for name in PORTABLE:
        Path("voice", name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(Path(whisper_train.__file__).parent / name, Path("voice", name))
    shutil.copytree(Path(unicode_rbnf.__file__).parent, "unicode_rbnf")
    Path("unicode_rbnf-0.dist-info").mkdir()  # it asks for its own version when it is imported
    Path("unicode_rbnf-0.dist-info/METADATA").write_text(metadata.distribution("unicode_rbnf").read_text("METADATA"))
    text = "12.03.2024 было 21 ₽, т.е. 5%. Да?"
    program = (
        "import json, sys; sys.path.insert(0, '.'); from voice.text.front_end import *; r, t = json.load(sys.stdin);"
        "print(json.dumps([units_of(each) for each in TextFrontEnd.of(r).sentences(t, 40)]))"
    )
    sent = json.dumps([front("ru").record(), text])
    done = subprocess.run([sys.executable, "-I", "-S", "-c", program], input=sent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [units_of(each) for each in front("ru").sentences(text, 40)]
