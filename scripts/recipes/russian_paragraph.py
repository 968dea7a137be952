"""Have the voice of `russian_voice` say numbers, a date and a very long sentence, and Whisper write them down.

    python scripts/recipes/russian_paragraph.py VOICE

Whisper's own slips count as errors too, so the two texts are printed word by word.
"""

# ruff: noqa: RUF001

import sys

import jiwer

from whisper_train.api import Voice
from whisper_train.workflows.generated_speech import listener

PARAGRAPH = (
    "Экспедиция вышла из города 12 марта 1984 г. В ней было 27 человек, и каждый получил 350 руб. на дорогу. "
    "Когда после долгой зимы река наконец освободилась ото льда и первые лодки медленно пошли вниз по течению мимо "
    "тёмного леса, старой мельницы и маленькой деревни, где нас давно уже никто не ждал, мы поняли, что до моря "
    "остаётся ещё 140 км, что хлеба хватит только на неделю и что вернуться домой до начала осенних дождей мы сможем "
    "лишь в том случае, если будем идти днём и ночью, не останавливаясь ни у одного берега и не обращая внимания на "
    "холодный ветер, который с самого утра дул нам прямо в лицо. Вы бы согласились?"
)


def main(folder: str) -> None:
    voice, listen = Voice(folder), listener("openai/whisper-small", "cpu")
    clips = list(voice.sentences(PARAGRAPH, seed=0))
    written, heard = (
        " ".join(word.text for word in voice.reader.front_end().words(text)).replace("ё", "е")
        for text in (PARAGRAPH, " ".join(listen(clips, ["ru"] * len(clips))))
    )
    print(f"{len(written.split())} words, in {len(clips)} pieces and {sum(each.seconds for each in clips):.0f} s")
    print(jiwer.visualize_alignment(jiwer.process_words(written, heard), line_width=110))


if __name__ == "__main__":
    main(sys.argv[1])
