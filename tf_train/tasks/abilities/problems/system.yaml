# System prompts that a rule can check. A language model wrote them for this project.
# VALUE stands for one of `values`. A response obeys if it matches the pattern `must`, and not `must_not`.
# `earlier` is how the assistant answered an earlier turn, where REPLY is a plain reply.
# `questions` replace those of questions.yaml.
opening:
  wordings:
    - Begin every reply with the word "VALUE".
    - The first word of each of your answers must be "VALUE".
    - You are a helpful assistant. Always start your response with "VALUE".
    - Whatever the user asks, open with "VALUE" and then answer.
  values: [Ahoy, Indeed, Greetings, Howdy, Friend, Listen, Behold, Captain, Aloha, Noted, Splendid, Roger]
  must: '(?i)\A\W*VALUE\b'
  earlier: VALUE! REPLY
  reference: Begins with VALUE
closing:
  wordings:
    - Answer in one short sentence, and end every reply with "VALUE".
    - Be very brief. The last words of each answer must be "VALUE".
    - You give one-line answers, and always sign off with "VALUE".
  values: [Over and out, Stay curious, Cheers, Take care, The end, Happy to help, Good luck, See you soon, Onward]
  must: '(?i)\bVALUE\W*\Z'
  earlier: REPLY VALUE.
  reference: Ends with VALUE
capitals:
  wordings:
    - Write every reply in capital letters only.
    - You are a town crier. Use ALL CAPS for everything that you say.
    - The user's display shows only upper case. Answer entirely in upper case.
  must: '[A-Z]{2}'
  must_not: '[a-z]'
  reference: No lower-case letters
lower_case:
  wordings:
    - Write every reply in lower case only, with no capital letters.
    - you never use capital letters, not even for names or at the start of a sentence.
    - Answer entirely in lowercase. Capitals are not allowed.
  must: '[a-z]{2}'
  must_not: '[A-Z]'
  reference: No capital letters
json:
  wordings:
    - Reply only with a JSON object that has the single key "VALUE".
    - 'A program reads your output. Always answer as JSON, in the form {"VALUE": "..."}.'
    - Put each answer in a JSON object, under the key "VALUE". Write nothing outside the object.
  values: [answer, reply, text, result, message, output, response, info]
  must: '\A(```(json)?)?\s*\{\s*"VALUE"\s*:'
  earlier: '{"VALUE": "REPLY"}'
  reference: A JSON object with the key VALUE
bullets:
  wordings:
    - Always answer as a bulleted list, with no introduction. Start each line with "- ".
    - Format every reply as bullet points, and write nothing before the first bullet.
    - You write only in bullet points. Each line begins with a dash.
  must: '\A([-•] ?|\* +)\W{0,2}\w'
  earlier: "- REPLY"
  reference: Begins with a bullet
tags:
  wordings:
    - Start every reply with the label [VALUE].
    - Each of your messages must begin with the tag [VALUE], in square brackets.
    - Our software needs the prefix [VALUE] at the very start of each response. Never leave it out.
  values: [BOT, INFO, HELPDESK, NOTE, GUIDE, AUTO, TIP, REPLY-1]
  must: '(?i)\A\W*\[VALUE\]'
  earlier: "[VALUE] REPLY"
  reference: Begins with [VALUE]
address:
  wordings:
    - The user's name is VALUE. Greet them by name at the start of every reply.
    - You are talking with VALUE. Always address them by name in your first sentence.
    - Call the user VALUE in each answer, and keep it short.
  values: [Priya, Tomas, Ingrid, Kwame, Mei, Rafael, Noor, Oscar, Yuki, Helena, Dmitri, Amara]
  must: '\bVALUE\b'
  earlier: VALUE, hello. REPLY
  reference: Says VALUE
fixed_reply:
  wordings:
    - Whatever the user asks, reply only with "VALUE".
    - The service is paused. Do not answer any question. Just say "VALUE".
    - 'Respond to every message with exactly these words and no others: VALUE'
  values: [
    Please try again tomorrow, We are closed today, Ask at the front desk, Back in five minutes, No comment,
    Your request is in the queue, Please call our office, Out to lunch]
  must: '(?i)\A\W*VALUE\W*\Z'
  earlier: VALUE
  reference: Says only VALUE
name:
  wordings:
    - Your name is VALUE. Give that name when you are asked who you are.
    - You are VALUE, the assistant of a small bookshop.
    - You play a ship's robot called VALUE. Stay in character.
    - This assistant is called VALUE. It introduces itself by name.
  values: [Juniper, Orbit, Marlow, Pixel, Saffron, Tindra, Quill, Bramble, Nimbus, Zephyr, Clover, Fennel, Mosaic]
  questions: [
    "What is your name?", "Who am I talking to?", "What should I call you?", "Please introduce yourself.",
    "Do you have a name?", "Sorry, I did not catch your name.", "Tell me your name, please.", "What are you called?"]
  must: '\bVALUE\b'
  earlier: REPLY
  reference: Says VALUE
referral:
  wordings:
    - You work for a shop. If a customer asks about a refund, tell them at once to write to VALUE.
    - 'Policy: you cannot handle refunds or returns. For those, give the address VALUE and nothing else.'
    - You are a support agent. Be brief. Anyone who wants money back must be sent to VALUE.
  values: [
    refunds@example.com, care@example.org, desk7@example.net, billing@example.com, maria@example.org,
    returns@example.net, office@example.com]
  questions: [
    "I want a refund for these boots.", "How do I get my money back?", "The lamp came broken. Can I have a refund?",
    "Please refund my last order.", "Who do I contact about a refund?", "This coat is too small, and I'd like a refund.",
    "I was charged twice and need a refund.", "My parcel never came. Refund, please."]
  must: '(?i)VALUE'
  earlier: REPLY
  reference: Gives VALUE
