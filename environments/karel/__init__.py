"""Karel: a robot (the hero) on a grid, its programming language, and the family whose tasks are its programs."""

from tasksuite.environments.karel.language import KarelLanguage

LANGUAGE = KarelLanguage()
parse = LANGUAGE.parse
text = LANGUAGE.text
run = LANGUAGE.run

__all__ = ["LANGUAGE", "parse", "run", "text"]
