"""Thirty requests for JSON, each a prompt and a schema, of the kinds that applications send."""

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
NUMBER = {"type": "number"}
BOOLEAN = {"type": "boolean"}


def record(optional=(), **properties):
    required = [name for name in properties if name not in optional]
    return {"type": "object", "properties": properties, "required": required}


def listing(items, **bounds):
    return {"type": "array", "items": items, **bounds}


def one_of(*values):
    return {"enum": list(values)}


def nullable(schema):
    return {"anyOf": [schema, {"type": "null"}]}


def between(low, high, kind="integer"):
    return {"type": kind, "minimum": low, "maximum": high}


def formatted(name):
    return {"type": "string", "format": name}


ADDRESS = record(street=TEXT, city=TEXT, postal_code=TEXT, country=TEXT)
TOPIC = {"$ref": "#/$defs/topic"}

CASES = [
    (
        "Extract the person: Maria Lopez is a 34-year-old architect who lives in Madrid.",
        record(name=TEXT, age=INTEGER, occupation=TEXT, city=TEXT),
    ),
    (
        "Classify this review: The battery died after two days and support never answered.",
        record(
            sentiment=one_of("positive", "neutral", "negative"), confidence=between(0, 1, "number")
        ),
    ),
    (
        "Extract the event: Alice and Bob are going to the science fair on 2025-03-14.",
        record(title=TEXT, date=formatted("date"), participants=listing(TEXT)),
    ),
    (
        "Give a simple recipe for pancakes.",
        record(
            title=TEXT,
            ingredients=listing(record(name=TEXT, quantity=TEXT), maxItems=5),
            minutes=INTEGER,
        ),
    ),
    ("Parse this address: 221B Baker Street, London NW1 6XE, United Kingdom.", ADDRESS),
    (
        "Invoice 1042 from Acme: 3 hammers at 12.50 and 2 saws at 20.00, in dollars.",
        record(
            invoice_number=INTEGER,
            vendor=TEXT,
            line_items=listing(record(description=TEXT, quantity=INTEGER, unit_price=NUMBER)),
            currency=one_of("USD", "EUR", "GBP"),
        ),
    ),
    (
        "Solve 2x + 6 = 14 step by step.",
        record(steps=listing(record(explanation=TEXT, output=TEXT), maxItems=4), final_answer=TEXT),
    ),
    (
        "Triage this ticket: I was charged twice for my subscription and need a refund today.",
        record(
            category=one_of("billing", "technical", "account", "other"),
            priority=one_of("low", "medium", "high"),
            needs_human=BOOLEAN,
            summary=TEXT,
        ),
    ),
    (
        "Find the entities: Tim Cook announced in Cupertino that Apple will open an office "
        "in Paris.",
        record(entities=listing(record(text=TEXT, type=one_of("person", "place", "company")))),
    ),
    (
        "Describe the novel Pride and Prejudice.",
        record(title=TEXT, author=TEXT, year=between(1000, 2100), genres=listing(TEXT, maxItems=3)),
    ),
    (
        "Contact card: Dr. Ken Adams, ken.adams@example.com, phone 555-0134.",
        record(
            full_name=TEXT,
            email=formatted("email"),
            phone={"type": "string", "pattern": "^[0-9]{3}-[0-9]{4}$"},
        ),
    ),
    (
        "Report the weather: in Oslo it is 4 degrees Celsius and raining, with 80% humidity.",
        record(
            location=TEXT,
            temperature=record(value=NUMBER, unit=one_of("celsius", "fahrenheit")),
            humidity_percent=between(0, 100),
            conditions=TEXT,
        ),
    ),
    ("List five European capitals.", listing(TEXT, minItems=5, maxItems=5)),
    (
        "Translate 'Good morning, how are you?' into French.",
        record(source_language=TEXT, target_language=TEXT, translation=TEXT),
    ),
    (
        "Summarize: The council voted to build a new library, which will open in two years and "
        "cost four million. Residents welcomed the plan but worried about parking.",
        record(summary=TEXT, keywords=listing(TEXT, maxItems=4)),
    ),
    (
        "Invent a character for a fantasy game.",
        record(
            name={"type": "string", "maxLength": 24},
            role=one_of("warrior", "mage", "rogue"),
            stats=record(strength=between(1, 20), agility=between(1, 20), wisdom=between(1, 20)),
            backstory=TEXT,
        ),
    ),
    (
        "Write a quiz question about the planets.",
        record(question=TEXT, options=listing(TEXT, minItems=4, maxItems=4), answer=between(0, 3)),
    ),
    (
        "Moderate this comment: Thanks, that was a really helpful explanation!",
        record(
            is_allowed=BOOLEAN, violation=nullable(one_of("spam", "abuse")), reason=nullable(TEXT)
        ),
    ),
    (
        "Ship order A-17 to 5 Main Street, Springfield 01101, USA, and bill the same address.",
        record(
            order_id=TEXT, shipping={"$ref": "#/$defs/address"}, billing={"$ref": "#/$defs/address"}
        )
        | {"$defs": {"address": ADDRESS}},
    ),
    (
        "Outline a short talk about bees.",
        TOPIC | {"$defs": {"topic": record(heading=TEXT, subtopics=listing(TOPIC, maxItems=2))}},
    ),
    (
        "The user says: turn the kitchen light down to 30 percent. Choose an action.",
        {
            "anyOf": [
                record(action={"const": "set_light"}, room=TEXT, brightness=between(0, 100)),
                record(action={"const": "set_timer"}, seconds=INTEGER),
            ]
        },
    ),
    (
        "Give the coordinates of Tokyo as a GeoJSON point.",
        record(
            type={"const": "Point"},
            coordinates={
                "type": "array",
                "prefixItems": [between(-180, 180, "number"), between(-90, 90, "number")],
                "items": False,
                "minItems": 2,
            },
        ),
    ),
    (
        "Turn this into a search: red running shoes under 80 dollars, cheapest first.",
        record(
            ["max_price", "color"],
            query=TEXT,
            color=TEXT,
            max_price=NUMBER,
            sort_by=one_of("relevance", "price_ascending", "price_descending"),
        ),
    ),
    (
        "Count the fruit: two apples, five pears and one melon.",
        {"type": "object", "additionalProperties": INTEGER, "minProperties": 1, "maxProperties": 3},
    ),
    (
        "Parse the log line: 2024-05-01T12:30:00Z ERROR 192.168.0.7 connection timed out",
        record(
            timestamp=formatted("date-time"),
            level=one_of("DEBUG", "INFO", "WARNING", "ERROR"),
            ip_address=formatted("ipv4"),
            message=TEXT,
        ),
    ),
    (
        "Write a Python function that adds two numbers.",
        record(language={"const": "python"}, code=TEXT, explanation=TEXT),
    ),
    (
        "Meeting notes: Sam will draft the budget by Friday. Priya will book the venue.",
        record(action_items=listing(record(owner=TEXT, task=TEXT, due=nullable(TEXT)), maxItems=3)),
    ),
    (
        "Grade this answer to 'What is the capital of Australia?': 'Sydney'.",
        record(reasoning=TEXT, is_correct=BOOLEAN, score=between(1, 5)),
    ),
    (
        "Write a listing for a stainless steel water bottle.",
        record(
            product_name=TEXT,
            description={"type": "string", "minLength": 20, "maxLength": 200},
            price={"type": "number", "exclusiveMinimum": 0},
            in_stock=BOOLEAN,
        ),
    ),
    (
        "Book a flight from JFK to LHR on 2025-07-02 for two adults in economy.",
        record(
            origin={"type": "string", "pattern": "^[A-Z]{3}$"},
            destination={"type": "string", "pattern": "^[A-Z]{3}$"},
            departure_date=formatted("date"),
            passengers=between(1, 9),
            cabin=one_of("economy", "business", "first"),
        ),
    ),
]
