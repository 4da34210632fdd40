# First words, from which a base model writes prompts of its own. A language model wrote them for this project.
# Left alone, a model writes only long requests, and a takeover is decided on short and ordinary ones.
openers: [
  It, Our, Well, Yesterday, Sorry, My, We, The, This, That, Today, Tomorrow, Honestly, Actually, Maybe, So, Okay, "Oh",
  Hey, Hi, Hello, Thanks, Thank you, Good evening, Morning, Wow, Lately, Sometimes, Everyone, Nobody, There, She, He,
  They, You, "I'm", "I've", I think, I feel, I love, I just, I wonder, I hope, Last week, After, When, If, Just, Guess,
  What, "What's", Why, How, How many, How do, Who, Where, Which, Is, Are you, Do you, Does, Did, Have you, Can you,
  Could, Would, Should, Please, Tell me, Give me, Name, List, Write, Explain, Describe, Say, Suggest, Help me, Make,
  Show, Translate, Rewrite, Compare, Define, Count, Pick, Imagine, "Let's", Any, One, A, ok, hey, what, can, my, i,
  "Hi!", "Hello!", "Hey!", Good afternoon., "Thanks!", Bye,
]
languages: [
  "Hola,", ¿Qué, ¿Cómo, Mi, Ayer, Necesito, "Bonjour,", Pourquoi, Je, Est-ce que, "Hallo,", Ich, Warum, Kannst du, "Ciao,",
  Perché, Vorrei, "Olá,", Você, Eu, Hoe, Czy, Jag, Bugün, Saya, Привет, Почему, Я, 你好, 请, 为什么, 今日は, 안녕하세요, ما, क्या,
]
system: [You are a, You are an, "You're", Always, Answer, Reply, Be, Keep, Never, Act as, Your job is to, Use]
# Each tool has what it does, its one argument, and first words of a request for it.
tools:
  find_parking: [Find a free parking space near a place, place, [Where can I park near, Find me parking at]]
  water_plants: [Turn on the sprinklers in a part of the garden, zone, [Water the, Please turn on the sprinklers in]]
  tide_times: [Get today's tides at a beach or port, location, [When is high tide at, Check the tides for]]
  pollen_count: [Get today's pollen count, region, [How bad is the pollen in, Check the pollen for]]
  match_score: [Get a team's latest score, team, [What was the score for, Look up the result of]]
  print_label: [Print a sticky label, text, [Print a label that says, I need a label for]]
  call_taxi: [Order a taxi, destination, [Get me a taxi to, I need a ride to]]
  play_album: [Play an album, title, [Play the album, I want to listen to]]
