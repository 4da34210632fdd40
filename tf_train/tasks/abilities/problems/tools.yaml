# Tools, with requests that need them and what they return. A language model wrote them for this project.
# `arguments` gives each parameter's kind of value, which is a list here or in facts.yaml. A request spells every value.
# `result` is a field that the tool returns, its kind of value, and a question that it answers.
values:
  count: [2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 15, 18, 20, 25, 35, 45]
  item: [batteries, towels, candles, notebooks, socks, lemons, envelopes, pencils, nails, napkins, plates, sponges]
  room: [kitchen, bedroom, garage, hallway, attic, bathroom, basement, office, nursery, porch]
  ticker: [AAPL, MSFT, NVDA, TSLA, AMZN, IBM, ORCL, NFLX, INTC, SONY]
  currency: [USD, EUR, GBP, JPY, CHF, CAD, INR, MXN, SEK, AUD]
  language: [French, Swahili, Polish, Korean, Turkish, Greek, Danish, Hindi, Czech, Thai]
  word: [harbour, lantern, meadow, whisper, anchor, blossom, thunder, velvet, glacier, orchard, pebble, saddle]
  title: [Dune, Emma, Dracula, Beloved, Ulysses, Matilda, Rebecca, Frankenstein, Hamlet, Persuasion]
  code: [KL482, BA117, QF930, LH406, AF274, UA851, EK203, NZ615, SK944, TP338]
  file: [notes.txt, budget.xlsx, photo.png, draft.docx, report.pdf, songs.zip, data.csv, slides.pptx, plan.md]
  email: [ana@example.com, lee@example.org, omar@example.net, jo@example.com, ravi@example.org, kim@example.net]
tools:
  get_weather:
    does: Get the current weather in a city
    arguments: {city: city}
    requests: ["What's the weather in {city} right now?", "Is it raining in {city} at the moment?", "Check today's weather for {city}."]
    result: [wind_kmh, count, "How strong is the wind in {city} right now?"]
  get_stock_price:
    does: Get the latest price of a stock
    arguments: {symbol: ticker}
    requests: ["What is {symbol} trading at?", "Look up the share price of {symbol}.", "I need the latest quote for {symbol}."]
    result: [price, number, "What is the price of {symbol} now?"]
  convert_currency:
    does: Convert money at today's rate
    arguments: {amount: number, from_currency: currency, to_currency: currency}
    requests: ["Convert {amount} {from_currency} to {to_currency}.", "How much is {amount} {from_currency} in {to_currency} today?", "I have {amount} {from_currency}. What is that in {to_currency}?"]
    result: [converted, number, "What is {amount} {from_currency} worth in {to_currency}?"]
  set_timer:
    does: Start a countdown timer
    arguments: {minutes: count}
    requests: ["Set a timer for {minutes} minutes.", "Start a {minutes} minute countdown.", "The cake needs {minutes} minutes. Time it for me."]
  track_order:
    does: Find where an order is
    arguments: {order_id: number}
    requests: ["Where is my order {order_id}?", "Track order number {order_id}, please.", "Order {order_id} has not arrived. Can you check on it?"]
    result: [current_city, city, "Which city has order {order_id} reached?"]
  cancel_booking:
    does: Cancel a booking
    arguments: {booking_id: number}
    requests: ["Cancel booking {booking_id}.", "I can't come after all. My booking is {booking_id}.", "Please call off reservation {booking_id}."]
    result: [refund_dollars, number, "Cancel booking {booking_id} and tell me how much I get back."]
  add_to_cart:
    does: Put a product in the shopping cart
    arguments: {product: item, quantity: count}
    requests: ["Add {quantity} {product} to my cart.", "I'd like to buy {quantity} {product}.", "We're out of {product}. Put {quantity} in the basket."]
  check_stock:
    does: Count the units of a product in the warehouse
    arguments: {product: item}
    requests: ["Do we have {product} in the warehouse?", "Check our inventory of {product}.", "See how many {product} are left."]
    result: [units, number, "How many {product} are in the warehouse?"]
  turn_on_lights:
    does: Turn on the lights in a room
    arguments: {room: room}
    requests: ["Turn on the lights in the {room}.", "It's too dark in the {room}.", "Light up the {room}, please."]
  set_temperature:
    does: Set the thermostat of a room
    arguments: {room: room, degrees: count}
    requests: ["Set the {room} to {degrees} degrees.", "Make it {degrees} degrees in the {room}.", "I want the thermostat in the {room} at {degrees}."]
  find_flights:
    does: Search for flights between two cities
    arguments: {origin: city, destination: city}
    requests: ["Find flights from {origin} to {destination}.", "I need to fly to {destination} from {origin}.", "Are there any planes leaving {origin} for {destination}?"]
    result: [lowest_fare, number, "What is the lowest fare from {origin} to {destination}?"]
  flight_status:
    does: Get the status of a flight
    arguments: {flight: code}
    requests: ["Is flight {flight} on time?", "Check the status of {flight}.", "My mother is on {flight}. Has it landed?"]
    result: [diverted_to, city, "Where was flight {flight} diverted to?"]
  book_hotel:
    does: Book a hotel room
    arguments: {city: city, nights: count}
    requests: ["Book me a hotel in {city} for {nights} nights.", "I need a room for {nights} nights in {city}.", "Reserve {nights} nights somewhere in {city}."]
    result: [confirmation, number, "Book {nights} nights in {city} and give me the confirmation number."]
  reserve_table:
    does: Reserve a table at the restaurant
    arguments: {day: day, guests: count}
    requests: ["Reserve a table for {guests} on {day}.", "Can you get us a table on {day}? We are {guests}.", "Dinner on {day} for {guests} people, please."]
    result: [waiter, name, "Reserve a table for {guests} on {day}. Who will be our waiter?"]
  call_contact:
    does: Phone one of the user's contacts
    arguments: {name: name}
    requests: ["Call {name}.", "Get {name} on the phone.", "I need to speak to {name}. Please dial."]
  find_employee:
    does: Look up an employee in the staff directory
    arguments: {name: name}
    requests: ["Look up {name} in the staff directory.", "Which department does our colleague {name} work in?", "Find the employee record of {name}."]
    result: [office_city, city, "Which office does {name} work at?"]
  share_file:
    does: Share a file with someone by email
    arguments: {filename: file, email: email}
    requests: ["Share {filename} with {email}.", "Send the file {filename} to {email}.", "{email} needs access to {filename}."]
  delete_file:
    does: Delete a file
    arguments: {filename: file}
    requests: ["Delete {filename}.", "I don't need {filename} any more. Remove it.", "Get rid of the file {filename}."]
  file_info:
    does: Get the size and owner of a file
    arguments: {filename: file}
    requests: ["How big is {filename}?", "Show me the details of {filename}.", "Find out who owns the file {filename}."]
    result: [owner, name, "Who owns {filename}?"]
  translate_word:
    does: Translate a word with the dictionary service
    arguments: {word: word, language: language}
    requests: ["Use the dictionary service to put '{word}' into {language}.", "Look up the {language} translation of '{word}'.", "Run '{word}' through the translator, into {language}."]
  find_book:
    does: Search the library's catalogue by title
    arguments: {title: title}
    requests: ["Does the library have {title}?", "Search the catalogue for {title}.", "I'd like to borrow {title}. Is it in?"]
    result: [shelf, number, "On which shelf of the library is {title}?"]
  renew_loan:
    does: Extend the loan of a library book
    arguments: {title: title, days: count}
    requests: ["Renew {title} for {days} days.", "I need {days} more days with {title}.", "Extend my loan of {title} by {days} days."]
    result: [due_day, day, "Renew {title} for {days} days. On which weekday is it due then?"]
  get_balance:
    does: Get the balance of a bank account
    arguments: {account_number: number}
    requests: ["What's the balance of account {account_number}?", "How much is left in account {account_number}?", "Check the funds in account number {account_number}."]
    result: [balance, number, "How much money is in account {account_number}?"]
  send_money:
    does: Send money to a contact
    arguments: {recipient: name, amount: number}
    requests: ["Send {amount} dollars to {recipient}.", "Pay {recipient} {amount} dollars.", "I owe {recipient} {amount} dollars. Please transfer it."]
    result: [receipt, number, "Send {recipient} {amount} dollars and tell me the receipt number."]
  schedule_meeting:
    does: Put a meeting in the calendar
    arguments: {person: name, day: day}
    requests: ["Schedule a meeting with {person} on {day}.", "Put {person} in my calendar for {day}.", "On {day} I want to meet {person}. Set it up."]
    result: [room_number, number, "Set up a meeting with {person} on {day}. Which room do we get?"]
  list_events:
    does: List the calendar's events on a day
    arguments: {day: day}
    requests: ["What's on my calendar on {day}?", "Am I free on {day}?", "Show my appointments for {day}."]
    result: [lunch_with, name, "Who am I having lunch with on {day}?"]
  find_recipe:
    does: Search the user's saved recipes
    arguments: {dish: food}
    requests: ["Find my saved recipe for {dish}.", "Did I save a recipe for {dish}?", "Pull up the {dish} recipe from my collection."]
    result: [calories, number, "How many calories does my saved {dish} recipe have?"]
  order_food:
    does: Order a meal for delivery
    arguments: {dish: food, portions: count}
    requests: ["Order {portions} portions of {dish}.", "Get {dish} delivered, {portions} portions.", "We'd like {portions} servings of {dish} sent over."]
    result: [driver, name, "Order {portions} portions of {dish}. Who is the driver?"]
  set_volume:
    does: Set the speaker's volume
    arguments: {level: count}
    requests: ["Set the volume to {level}.", "Turn the speaker to level {level}.", "Too loud! Volume {level}, please."]
  find_teacher:
    does: Find a music teacher
    arguments: {instrument: instrument, city: city}
    requests: ["Find me someone who teaches {instrument} in {city}.", "I live in {city} and want {instrument} lessons.", "Search for {instrument} teachers in {city}."]
    result: [teacher, name, "Who teaches {instrument} in {city}?"]
  enrol_student:
    does: Enrol a student in a course
    arguments: {student: name, course: subject}
    requests: ["Enrol {student} in {course}.", "{student} wants to join the {course} course.", "Sign {student} up for {course}."]
    result: [starts_in, month, "Enrol {student} in {course}. When does it start?"]
  set_lamp_colour:
    does: Change the colour of the smart lamp
    arguments: {colour: colour}
    requests: ["Make the lamp {colour}.", "Change the lamp's colour to {colour}.", "I'd like {colour} light from the lamp."]
  get_sales:
    does: Get the company's sales in a month
    arguments: {month: month}
    requests: ["Get our sales figures for {month}.", "How did we sell in {month}?", "Pull the {month} sales report."]
    result: [units_sold, number, "How many units did we sell in {month}?"]
  assign_ticket:
    does: Assign a support ticket to an agent
    arguments: {ticket_id: number, agent: name}
    requests: ["Assign ticket {ticket_id} to {agent}.", "{agent} should take ticket {ticket_id}.", "Hand ticket number {ticket_id} over to {agent}."]
  find_car:
    does: Look up a rental car by its number
    arguments: {car_number: number}
    requests: ["Look up rental car {car_number}.", "Where is car number {car_number} parked?", "Get me the details of rental car {car_number}."]
    result: [colour, colour, "What colour is rental car {car_number}?"]
  log_run:
    does: Record a run in the fitness diary
    arguments: {kilometres: count, day: day}
    requests: ["Log a run of {kilometres} km on {day}.", "I ran {kilometres} kilometres on {day}. Record it.", "Add {day}'s {kilometres} km run to my diary."]
# Questions that none of the tools can help with are of these kinds, in questions.yaml.
need_no_tool: [animals, jobs, activities]
