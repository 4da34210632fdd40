# Everyday questions with short answers, for the members stopping, thinking and system.
# A language model wrote them for this project. Each subject fills the {} of some of its kind's wordings.
things:
  wordings:
    - What is {} used for?
    - What is {} usually made of?
    - Where could I buy {}?
    - Describe {} to a child.
    - Who would need {}?
    - What could I use in place of {}?
    - What should I look for when I choose {}?
    - Where in a house would you keep {}?
  subjects: [
    a ladder, a compass, an umbrella, a kettle, a stapler, a hammock, a wheelbarrow, a thermometer, a violin, a tent,
    a corkscrew, a telescope, a doormat, a backpack, a candle, a whistle, a sieve, a padlock, a pillow, a skateboard,
    a rolling pin, a flashlight, a broom, a helmet, an envelope, a mirror, a saucepan, a tripod, a wallet, a harmonica,
    a rake, an apron, a stopwatch, a magnet, a sponge, a toaster, a suitcase, a chisel, a paintbrush, a raincoat,
    a calculator, a teapot, a fishing rod, a sleeping bag, a ruler, a funnel, a bookshelf, a hairdryer, a canoe, a drum,
    a watering can, an alarm clock, a sewing machine, a microscope, a kite, a screwdriver, a blanket, a lunchbox,
    a birdhouse, a dictionary, a cheese grater, a snow shovel, a picture frame, an easel, a yoga mat, a clothes peg]
animals:
  wordings:
    - What do {} eat?
    - Where do {} live?
    - Tell me a fact about {}.
    - How do {} stay safe?
    - What do {} look like?
    - Would {} make good pets?
    - How do {} get around?
  subjects: [
    otters, camels, penguins, owls, bees, dolphins, giraffes, hedgehogs, squirrels, frogs, kangaroos, bats, goats,
    wolves, crabs, parrots, turtles, rabbits, zebras, ants, whales, foxes, pandas, snails, eagles, beavers, llamas,
    jellyfish, moles, flamingos, koalas, salmon, lizards, swans, donkeys, seals, butterflies, hamsters, gorillas,
    reindeer, crows, sloths, lobsters, peacocks, badgers, cheetahs, ducks, seahorses, raccoons, elephants]
places:
  wordings:
    - What is {} known for?
    - What is the weather like in {}?
    - Name something to see in {}.
    - What should I pack for {}?
    - What food should I try in {}?
    - Where is {}?
    - When is a good time to visit {}?
  subjects: [
    Iceland, Kyoto, Peru, Venice, Morocco, Alaska, Lisbon, Kenya, Sydney, Nepal, Amsterdam, Cuba, Istanbul, Norway,
    Hawaii, Egypt, Vienna, Thailand, Dublin, Chile, Singapore, Scotland, Mumbai, Greece, Quebec, Vietnam, Prague,
    Jamaica, Seoul, Switzerland, Texas, Mongolia, Barcelona, New Zealand, Cape Town, Finland, Mexico City, Bali,
    Poland, Rio de Janeiro, Jordan, Chicago, Sicily, Madagascar, Hong Kong, Croatia, Berlin, Argentina, Wales, Ghana]
activities:
  wordings:
    - Give me one tip for {}.
    - What do I need for {}?
    - What is a common mistake in {}?
    - What is the first step in {}?
    - What is the hardest part of {}?
    - Encourage a friend who is nervous about {}.
    - How long should I allow for {}?
  subjects: [
    baking bread, learning to swim, growing tomatoes, painting a wall, running a mile, moving house, saving money,
    writing a letter, training a puppy, making tea, ironing a shirt, giving a speech, planning a picnic, learning chess,
    washing a car, taking photos, cooking rice, riding a bike, knitting a scarf, studying for a test, wrapping a gift,
    cleaning an oven, planting a tree, packing a suitcase, hosting a dinner, learning guitar, drawing a face,
    hiking in the hills, fixing a flat tire, making pancakes, starting a diary, building a sandcastle, hanging a shelf,
    learning Italian, tidying a garage, buying a used car, brewing coffee, ice skating, making soup, juggling,
    sewing on a button, reading a map, singing in a choir, mowing a lawn, folding laundry, lighting a campfire,
    applying for a job, babysitting, birdwatching, making jam]
words:
  wordings:
    - What does "{}" mean?
    - Give a synonym for "{}".
    - What is the opposite of "{}"?
    - Use the word "{}" in a sentence.
    - Name something that can be {}.
    - Explain the word "{}" to someone who is learning English.
  subjects: [
    fragile, ancient, generous, narrow, cheerful, bitter, enormous, clumsy, silent, brave, damp, curious, hollow,
    polite, rapid, stubborn, smooth, weary, vivid, humble, scarce, tidy, fierce, shallow, loyal, gloomy, flexible,
    eager, crooked, honest, slippery, patient, sturdy, anxious, transparent, thrifty, graceful, stale, remote, noisy,
    cautious, fragrant, blunt, temporary, sleepy, crowded, wise, sticky, modern, gentle]
jobs:
  wordings:
    - What does {} do?
    - Name a tool that {} uses.
    - Where does {} work?
    - What skill does {} need most?
    - Write a thank-you line for {}.
    - Why might someone want to be {}?
  subjects: [
    a baker, a pilot, a nurse, a plumber, a librarian, a farmer, an architect, a dentist, a firefighter, a tailor,
    a carpenter, a translator, a vet, a gardener, an electrician, a journalist, a chef, a lifeguard, a mechanic,
    a pharmacist, a teacher, an astronomer, a florist, a barber, a judge, a potter, a sailor, an accountant,
    a photographer, a midwife, a beekeeper, a bus driver, a geologist, a referee, a locksmith, a waiter, a composer,
    a park ranger, an optician, a postal worker]
foods:
  wordings:
    - What goes well with {}?
    - How should I store {}?
    - Name a dish that uses {}.
    - Describe the taste of {}.
    - Suggest a snack with {}.
    - What can replace {} in a recipe?
  subjects: [
    honey, spinach, lentils, mushrooms, yogurt, almonds, ginger, peaches, oats, garlic, cheddar, avocado, cinnamon,
    carrots, tofu, lemons, chickpeas, basil, coconut, potatoes, strawberries, butter, noodles, pumpkin, olives, eggs,
    mango, cabbage, walnuts, mint, sardines, rhubarb, bananas, mustard, sweet corn, dark chocolate, leeks, raisins,
    cucumber, maple syrup]
