"""Rules that forbid tokens while a reply is written: grammars and the thinking budget."""
