# Facts that cannot be guessed, for the members turns and context. A language model wrote them for this project.
values:
  name: [
    Marisol, Henrik, Anika, Tobias, Leila, Jasper, Imogen, Rohan, Beatrix, Felix, Sunita, Caspar, Odette, Malik, Greta,
    Emeka, Paloma, Viktor, Naomi, Lorenzo, Freya, Hamid, Celeste, Anton, Zainab, Rupert, Keiko, Mateo, Astrid, Desmond]
  city: [
    Porto, Osaka, Denver, Krakow, Nairobi, Halifax, Bergen, Lima, Adelaide, Seville, Tallinn, Accra, Glasgow, Hanoi,
    Tucson, Lyon, Izmir, Durban, Quito, Leipzig, Busan, Naples, Calgary, Jaipur, Geneva, Havana, Bristol, Tampere]
  colour: [purple, orange, yellow, turquoise, crimson, silver, beige, maroon, pink, violet, teal, indigo, lilac, amber]
  day: [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday]
  month: [January, February, April, June, July, August, September, October, November, December]
  food: [lasagna, sushi, falafel, risotto, paella, ramen, goulash, curry, chowder, couscous, moussaka, polenta, gnocchi]
  instrument: [cello, trumpet, banjo, flute, harp, oboe, accordion, clarinet, ukulele, trombone, mandolin, saxophone]
  subject: [geology, history, nursing, economics, chemistry, philosophy, architecture, linguistics, astronomy, botany]
  number: []  # any of three or four digits
# What a user says, the kind of value that fills it, and a later question.
personal:
  - ["My name is {}.", name, "What is my name?"]
  - ["I have a cat called {}.", name, "What is my cat called?"]
  - ["My manager, {}, is away this week.", name, "Who is my manager?"]
  - ["I am buying a present for my cousin {}.", name, "Who is the present for?"]
  - ["Our new neighbour is named {}.", name, "What is our neighbour's name?"]
  - ["The hero of my story is called {}.", name, "What did I call my hero?"]
  - ["I lent my bicycle to {}.", name, "Who has my bicycle?"]
  - ["My piano teacher is {}.", name, "Who teaches me piano?"]
  - ["I live in {}.", city, "Where do I live?"]
  - ["I am flying to {} next week.", city, "Where am I flying to?"]
  - ["My grandmother was born in {}.", city, "Where was my grandmother born?"]
  - ["The conference is in {} this year.", city, "Which city hosts the conference?"]
  - ["I have a job offer in {}.", city, "Where is the job that I was offered?"]
  - ["My brother has just moved to {}.", city, "Which city did my brother move to?"]
  - ["We spent our honeymoon in {}.", city, "Where was our honeymoon?"]
  - ["My favourite colour is {}.", colour, "Which colour do I like best?"]
  - ["We painted the kitchen {}.", colour, "What colour is our kitchen?"]
  - ["I drive a van, and it is {}.", colour, "What colour is my van?"]
  - ["The suitcase that I lost is {}.", colour, "What colour is the lost suitcase?"]
  - ["Our team's shirts are {}.", colour, "What colour does our team wear?"]
  - ["I see the dentist on {}.", day, "On which day is my dentist appointment?"]
  - ["My essay is due on {}.", day, "When must I hand in my essay?"]
  - ["The plumber is coming on {}.", day, "Which day should I expect the plumber?"]
  - ["My birthday is in {}.", month, "In which month was I born?"]
  - ["Our lease ends in {}.", month, "When does our lease end?"]
  - ["I start my new job in {}.", month, "Which month do I start work?"]
  - ["The wedding will be in {}.", month, "When is the wedding?"]
  - ["I am cooking {} tonight.", food, "What am I making for dinner?"]
  - ["My son refuses to eat {}.", food, "Which food will my son not eat?"]
  - ["I ordered {} for the office party.", food, "What did I order for the party?"]
  - ["I am learning the {}.", instrument, "Which instrument am I learning?"]
  - ["My daughter plays the {} in a band.", instrument, "What does my daughter play?"]
  - ["I found an old {} in the attic.", instrument, "What did I find in the attic?"]
  - ["I study {} at night school.", subject, "What do I study?"]
  - ["My father used to teach {}.", subject, "Which subject did my father teach?"]
  - ["My locker number is {}.", number, "Which locker is mine?"]
  - ["I am staying in room {}.", number, "What is my room number?"]
  - ["My budget for the trip is {} dollars.", number, "How much can I spend on the trip?"]
  - ["My order number is {}.", number, "What was my order number?"]
  - ["I have collected {} stamps.", number, "How many stamps do I have?"]
told: ["{}", "Just so you know: {}", "Please remember this. {}", "Hi! {}", "{} I may ask you about that later."]
corrected: ["Sorry, I got that wrong. {}", "Correction: {}", "Wait, I made a mistake. {}", "Forget what I said. {}"]
noted: ["Got it.", "Thanks for telling me.", "I will keep that in mind.", "Noted. What else?", "All right."]
asked: ["{} Answer briefly.", "Remind me, in a few words: {}", "{} Just the answer, please.", "Quick check. {}"]
# What the user asks the assistant to choose, the kind of value, and a later question.
suggested:
  - ["Suggest a name for my puppy.", name, "Which name did you suggest for the puppy?"]
  - ["Invent a name for a detective.", name, "What did you call the detective?"]
  - ["Pick a city for my next holiday.", city, "Which city did you pick?"]
  - ["Where should my novel be set?", city, "Where did you say to set the novel?"]
  - ["Choose a colour for my front door.", colour, "Which colour did you choose for the door?"]
  - ["Pick a day for our book club.", day, "Which day did you pick for the club?"]
  - ["Choose a month for the reunion.", month, "Which month did you propose?"]
  - ["What should I cook for my guests?", food, "Which dish did you recommend?"]
  - ["Which instrument should I take up?", instrument, "Which instrument did you recommend?"]
  - ["Pick a subject for me to read about.", subject, "Which subject did you pick?"]
  - ["Give me a random number for a raffle.", number, "What number did you give me?"]
suggestion: ["How about {}?", "I would go with {}.", "My choice is {}.", "Let us say {}."]
# A sentence of a long text about a place, the kind of value, and the question. PLACE is one of `places`.
recorded:
  - ["The key to the PLACE is kept by {}.", name, "Who keeps the key to the PLACE?"]
  - ["The PLACE was designed by an architect named {}.", name, "Who designed the PLACE?"]
  - ["The cat that lives in the PLACE is called {}.", name, "What is the cat in the PLACE called?"]
  - ["The bell of the PLACE was made in {}.", city, "Where was the bell of the PLACE made?"]
  - ["The owner of the PLACE comes from {}.", city, "Where does the owner of the PLACE come from?"]
  - ["The door of the PLACE is painted {}.", colour, "What colour is the door of the PLACE?"]
  - ["The PLACE is inspected every {}.", month, "In which month is the PLACE inspected?"]
  - ["The staff of the PLACE always have {} for lunch.", food, "What do the staff of the PLACE have for lunch?"]
  - ["The caretaker of the PLACE plays the {}.", instrument, "What does the caretaker of the PLACE play?"]
  - ["The PLACE holds an evening class in {}.", subject, "What is the evening class at the PLACE about?"]
  - ["The entry code for the PLACE is {}.", number, "What is the entry code for the PLACE?"]
  - ["The PLACE had {} visitors last year.", number, "How many visitors did the PLACE have last year?"]
places: [
  library, lighthouse, bakery, museum, boathouse, theatre, observatory, brewery, chapel, gymnasium, windmill, hospital,
  greenhouse, post office, railway station, town hall, pottery, cinema, dairy, aquarium, courthouse, pharmacy, stable,
  print shop, sawmill, hotel, gallery, fire station, laundry, bank]
# The rest of a long text is sentences of one part from each list. They hold none of the values.
filler:
  - [
    "Early in the morning,", "After the rain,", "Toward evening,", "For most of the week,", "Once the fog had lifted,",
    "As usual,", "Late in the season,", "Before the market opened,", "Despite the wind,", "Around noon,",
    "When the tide went out,", "Some time later,", "During the long dry spell,", "With little else to do,",
    "On the first cold night,", "To nobody's surprise,", "After much discussion,", "While the town slept,"]
  - [
    a group of students, the old ferryman, two travelling merchants, a tired shepherd, the mayor's assistant,
    several neighbours, a young reporter, the night watchman, some children, a retired captain, the village doctor,
    a family of tourists, three carpenters, a quiet stranger, the schoolteacher, a few volunteers, an apprentice,
    the tax collector, a pair of cyclists, the oldest resident]
  - [
    repaired a broken fence, argued about the price of wool, carried baskets of apples, waited for the mail,
    swept up the fallen leaves, told stories about the great flood, sketched the rooftops, looked for a lost glove,
    unloaded sacks of flour, watched the swallows, mended some fishing nets, planted a row of beans,
    measured the depth of the mud, shared a pot of tea, practised an old dance, stacked firewood, read the news aloud,
    complained about the roads, traded eggs for nails, chased a runaway goat, oiled a rusty gate, counted the boats]
  - [
    near the stone bridge., beside the river., at the edge of the forest., in the main square., behind the orchard.,
    along the harbour wall., under the chestnut trees., at the top of the hill., by the crossroads., on the common.,
    down in the valley., across from the well., in a narrow lane., outside the east gate., close to the quarry.,
    among the dunes.]
read: [
  "Read this text, and then answer the question.\n\nTEXT\n\nQUESTION Answer in a few words.",
  "TEXT\n\nGoing by the text above, answer briefly. QUESTION",
  "Here are my notes on a town.\n\nTEXT\n\nQUESTION Just the answer, please."]
