"""Episodes: completions of several turns, in which the policy calls tools or acts in an environment."""
