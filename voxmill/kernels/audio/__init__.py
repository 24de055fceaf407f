"""Audio: MFCC features, hidden Markov models, user adaptation and brushing scores."""
