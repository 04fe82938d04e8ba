"""Stage 2: passes take over the copies around them: padding, upsampling and concatenations."""
