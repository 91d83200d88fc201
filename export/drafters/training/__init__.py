"""Training a head that guesses a model's next tokens, for --draft train. torch is imported only when there is work."""
