"""Narrow kinds of traffic for learning_curve.py, generated from lists that a model wrote.

Each list is cut in two. The prompts to learn from use only its first part, and the unseen prompts
only the rest. So an unseen prompt has a subject, a question and a wording that were never served.
Support replies share their system message, as a product's requests do.
"""

import random
from collections.abc import Callable, Sequence

Chat = list[dict[str, str]]
Pick = Callable[[Sequence], object]

_LEARNT_SHARE = 2 / 3

# A table, and its columns: a name, a group, a number and a date.
_TABLES = [
    ("employees", "name", "department", "salary", "hire_date"),
    ("orders", "customer", "status", "total", "order_date"),
    ("products", "title", "category", "price", "added_on"),
    ("students", "full_name", "major", "gpa", "enrolled_on"),
    ("flights", "code", "airline", "delay", "departure_date"),
    ("books", "title", "genre", "pages", "published"),
    ("patients", "surname", "ward", "age", "admitted_at"),
    ("movies", "title", "director", "rating", "release_date"),
    ("invoices", "client", "currency", "amount", "due_date"),
    ("players", "nickname", "team", "score", "joined"),
    ("cars", "model", "brand", "mileage", "sold_on"),
    ("tickets", "subject", "priority", "hours", "opened_at"),
    ("hotels", "hotel_name", "city", "rooms", "built_on"),
    ("songs", "track", "artist", "plays", "recorded"),
    ("shipments", "parcel", "carrier", "weight", "sent_on"),
    ("donations", "donor", "campaign", "gift", "received"),
    ("sensors", "label", "building", "temperature", "checked_at"),
    ("recipes", "dish", "cuisine", "calories", "posted_on"),
]
_SQL_QUESTIONS = [
    "the average {number} for each {group}",
    "the {k} {table} with the highest {number}",
    "how many {table} there are in each {group}",
    "all {table} whose {number} is above {n}",
    "the {name} of {table} with a {date} after {year}",
    "each {group} with more than {k} {table}",
    "the sum of {number} for each year of {date}",
    "{table} whose {name} starts with the letter M",
    "the distinct values of {group}, in alphabetical order",
    "{table} with a {number} above the overall average",
    "the most recent row by {date}",
    "rows in which {group} is missing",
    "the lowest and the highest {number} per {group}",
    "every {name} that appears twice or more",
    "which {group} has the largest total {number}",
    "the second largest {number}",
    "the oldest {k} entries, with their {name} and {group}",
    "the count of entries with {number} between {k} and {n}",
]
_SQL_FRAMES = [
    "Table {schema}. Write a SQL query that returns {question}.",
    "Given {schema}, write SQL to find {question}.",
    "I have a table {schema}. How do I select {question} in SQL?",
    "Schema: {schema}\nWrite a SQL statement to list {question}.",
    "My database contains {schema}. I need {question}. What is the SQL?",
    "Using SQL, get me {question}. The data is in {schema}.",
]

_SUPPORT_SYSTEM = (
    "You are a support agent for an online shop. Write a polite reply to the customer."
)
_PRODUCTS = [
    *("blender", "laptop", "office chair", "winter jacket", "coffee maker", "phone case"),
    *("desk lamp", "backpack", "vacuum cleaner", "keyboard", "yoga mat", "toaster"),
    *("bicycle helmet", "printer", "tent", "wristwatch", "bookshelf", "hair dryer"),
]
_PROBLEMS = [
    "My {product} arrived damaged.",
    "I ordered a {product} {k} weeks ago and it still has not come.",
    "I was charged twice for my {product}.",
    "You sent me the wrong {product}.",
    "The {product} I bought fell apart after {k} days.",
    "I want to return the {product} from order {n}.",
    "The tracking number for my {product} does not work.",
    "My discount code was refused when I bought a {product}.",
    "I need to cancel order {n}, which is for a {product}.",
    "The refund for my {product} has not reached my account.",
    "I cannot log in to check on my {product}.",
    "The {product} is a different colour than in the picture.",
    "Some parts were missing from the box of the {product}.",
    "We moved house, and our {product} is going to the old address.",
    "The courier says he delivered a {product}, but nothing is at my door.",
    "Nobody emailed me an invoice for purchase {n}, a {product}.",
    "This {product} smells strange and seems to have been used before.",
    "A day after I paid for a {product}, its price dropped by {k}0 dollars.",
]
_OPENINGS = [
    "Hello,",
    "Hi there.",
    "Dear support,",
    "Good morning.",
    "Hey!",
    "To the service team:",
]
_CLOSINGS = [
    *("Can you help?", "What should I do?", "Please fix this.", "I am very unhappy."),
    *("Thanks, Maria", "I need an answer today.", "How will you put that right?"),
    *("Let me know my options. Tom", "This is really frustrating."),
]

_TOPICS = [
    *("la cuisine italienne", "le changement climatique", "la musique classique", "le football"),
    *("la lecture", "le télétravail", "la Révolution française", "le sommeil", "le jardinage"),
    *("l'intelligence artificielle", "la ville de Paris", "le cinéma", "l'énergie solaire"),
    *("la démocratie", "le vélo", "l'école", "la médecine", "le tourisme", "l'amitié"),
    *("la photographie", "le système solaire", "l'économie", "la peinture", "le café"),
    *("la natation", "l'agriculture", "le théâtre", "la forêt amazonienne", "le recyclage"),
    *("l'architecture", "le chocolat", "la philosophie", "le train", "la météo", "l'océan"),
    "la danse",
]
_FRENCH_QUESTIONS = [
    "Explique en quelques phrases ce qu'est {topic}.",
    "Pourquoi {topic} compte dans notre vie ?",
    "Écris un court paragraphe sur {topic}.",
    "Quels avantages présente {topic} ?",
    "Donne-moi trois faits sur {topic}.",
    "Comment présenter {topic} à un enfant ?",
    "Que penses-tu de ce sujet : {topic} ?",
    "Je prépare un exposé sur {topic}. Peux-tu m'aider ?",
    "Quels problèmes pose {topic} aujourd'hui ?",
    "Raconte une petite histoire sur {topic}.",
    "Décris {topic} avec des mots simples.",
    "Comment {topic} a changé depuis cent ans ?",
    "Mon voisin ne connaît pas {topic}. Que dois-je lui dire ?",
    "Rédige l'introduction d'un article concernant {topic}.",
    "À quoi ressemblera {topic} dans le futur ?",
    "J'aimerais mieux comprendre {topic} : par où commencer ?",
    "Résume l'essentiel à savoir pour découvrir {topic}.",
    "En quoi {topic} influence la société ?",
]


def _sql(pick: Pick, numbers: dict[str, int]) -> Chat:
    table, *columns = pick(_TABLES)
    names = dict(zip(("name", "group", "number", "date"), columns, strict=True))
    question = pick(_SQL_QUESTIONS).format(table=table, **names, **numbers)
    schema = f"{table}(id, {', '.join(columns)})"
    return [_user(pick(_SQL_FRAMES).format(schema=schema, question=question))]


def _support(pick: Pick, numbers: dict[str, int]) -> Chat:
    problem = pick(_PROBLEMS).format(product=pick(_PRODUCTS), **numbers)
    message = f"{pick(_OPENINGS)} {problem} {pick(_CLOSINGS)}"
    return [{"role": "system", "content": _SUPPORT_SYSTEM}, _user(message)]


def _french(pick: Pick, _: dict[str, int]) -> Chat:
    return [_user(pick(_FRENCH_QUESTIONS).format(topic=pick(_TOPICS)))]


def _user(text: str) -> dict[str, str]:
    return {"role": "user", "content": text}


KINDS = {"sql": _sql, "support": _support, "french": _french}


def generate(kind: str, count: int, unseen: bool) -> list[Chat]:
    """Distinct prompts, the same at every call."""
    rng = random.Random(f"{kind} {unseen}")

    def pick(choices: Sequence) -> object:
        cut = round(_LEARNT_SHARE * len(choices))
        return rng.choice(choices[cut:] if unseen else choices[:cut])

    chats: list[Chat] = []
    while len(chats) < count:
        numbers = {"k": rng.randint(2, 9), "n": rng.randint(100, 999)}
        chat = KINDS[kind](pick, numbers | {"year": rng.randint(2010, 2024)})
        if chat not in chats:
            chats.append(chat)
    return chats
