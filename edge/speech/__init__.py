"""Speech in both directions.

`transcriber` turns sound into text with Whisper. It uses `activity`, `window` and `timestamps`, and returns the types
in `transcript`.

`synthesizer` turns text into sound with Chatterbox. It runs `wording`, `text_to_token`, `token_to_wave` and `watermark`
in that order, and returns the types in `spoken`.
"""
