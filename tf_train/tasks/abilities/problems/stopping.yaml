# How a question of questions.yaml asks for a short answer. A language model wrote these for this project.
- "{} Answer in one sentence."
- "In one short sentence: {}"
- "{} Keep it very brief."
- "{} A few words will do."
- "Reply in under fifteen words. {}"
- "{} One line only, please."
- "Quick question, short answer please. {}"
- "{} Give a single sentence and nothing more."
