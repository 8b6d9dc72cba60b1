"""Seeded one-step word problems. No wording is shared between splits."""

import random
from collections.abc import Iterator
from itertools import cycle

from etude.schema.records import Json, Split

NAMES = ("Ada", "Bo", "Cleo", "Dara", "Emil", "Farah", "Gil", "Hugo", "Ines", "Jin", "Kofi", "Lena")
THINGS = ("acorns", "badges", "buttons", "candles", "crayons", "lemons", "magnets", "tickets")
# Each operation's wordings are dealt out in this order.
_DEAL: tuple[Split, ...] = ("train", "test", "train", "val", "train", "train")
# Model-written. The answer is `a` (operation) `b`, and `a` is the larger.
WORDINGS = {
    "+": (
        "{name} has {a} {things} and buys {b} more. How many {things} does {name} have now?",
        "{name} owned {a} {things}, then won another {b}. How many does {name} own now?",
        "One drawer holds {a} {things} and another holds {b}. How many are there in total?",
        "A stall had {a} {things} before {b} more arrived. How many does it have now?",
        "{name} collects {a} {things} and {other} collects {b}. How many do they have together?",
        "A shop sold {a} {things} on Monday and {b} on Tuesday. How many did it sell in all?",
        "There are {a} {things} in a jar. {name} puts in {b} more. How many are in the jar?",
        "A school has {a} red {things} and {b} blue ones. How many {things} is that altogether?",
        "{other} gives {b} {things} to {name}, who had {a}. How many does {name} have now?",
        "{name} counted {a} {things} upstairs and {b} downstairs. What is the total?",
        "A train carries {a} people, and {b} more get on. How many people are on the train?",
        "{name} walks {a} metres and then another {b} metres. How far does {name} walk?",
        "A library has {a} books and receives {b} new ones. How many books does it have?",
        "{name} read {a} pages last month and {b} this month. How many pages is that in all?",
        "{name} saved {a} dollars and then earned {b} more. How much does {name} have?",
        "A farm keeps {a} sheep and {b} goats. How many animals does it keep?",
        "{name} has {a} {things}. {other} has {b} more than that. How many does {other} have?",
        "A pile of {a} {things} is joined with a pile of {b}. How many are in the new pile?",
        "A team scored {a} points in one game and {b} in the next. What is its total score?",
        "A tank holds {a} litres, and {b} litres are added. How many litres are in it now?",
        "A desk costs {a} dollars and a lamp costs {b}. How much do they cost together?",
        "{name} made {a} {things}, and later made {b} extra. How many did {name} make?",
        "A club had {a} members when {b} others joined. How many members does it have now?",
        "{name} finds {b} {things} and adds them to a box of {a}. How many are in the box?",
        "A park has {a} oaks and {b} pines. How many trees are there altogether?",
        "{name} packed {a} {things} and {other} packed {b}. How many did both of them pack?",
        "In the morning {a} guests came, and at noon {b} more. How many guests came?",
        "A flock of {a} birds is joined by {b} more. How many birds are there now?",
        "{name} picked {a} plums and was given {b} more. How many plums does {name} have?",
        "A bakery made {a} rolls and {b} pies. How many items did it make in total?",
    ),
    "-": (
        "{name} has {a} {things} and loses {b}. How many {things} are left?",
        "{name} owned {a} {things}, then handed {b} to {other}. How many does {name} still own?",
        "A drawer held {a} {things}, and {b} were taken out. How many remain?",
        "A stall had {a} {things} before {b} were sold. How many does it have left?",
        "{name} has {a} {things} and {other} has {b}. How many more does {name} have?",
        "A shop stocks {a} {things} and sells {b} of them. How many are still in stock?",
        "There are {a} {things} in a jar. {name} removes {b}. How many are in the jar?",
        "A school had {a} {things}, but {b} went missing. How many {things} are left?",
        "{name} gives away {b} of {a} {things}. How many does {name} keep?",
        "{name} wants {a} {things} and has {b} so far. How many more does {name} need?",
        "A train carries {a} people, and {b} get off. How many people are on the train?",
        "A path is {a} metres long, and {name} has walked {b}. How far is left to go?",
        "A library has {a} books and lends out {b}. How many books stay on its shelves?",
        "A book has {a} pages, and {name} has read {b}. How many pages remain?",
        "{name} saved {a} dollars and then spent {b}. How much does {name} have?",
        "A farm keeps {a} sheep, and {b} run away. How many sheep does it have now?",
        "{name} has {a} {things}. {other} has {b} fewer than that. How many does {other} have?",
        "Of {a} {things}, {b} are damaged. How many are not damaged?",
        "One team scored {a} points and the other {b}. What is the difference?",
        "A tank holds {a} litres, and {b} litres leak out. How many litres are in it now?",
        "A desk costs {a} dollars, less a discount of {b}. How much does it cost now?",
        "{name} made {a} {things}, and threw {b} away. How many did {name} keep?",
        "A club had {a} members when {b} of them quit. How many members does it have now?",
        "{name} takes {b} {things} from a box of {a}. How many are left in the box?",
        "A park had {a} trees, and {b} were cut down. How many trees still stand?",
        "{name} brought {a} {things} and used {b}. How many are unused?",
        "A party had {a} guests, and {b} went home. How many guests stayed?",
        "From a flock of {a} birds, {b} fly away. How many birds remain?",
        "{name} picked {a} plums and ate {b}. How many plums does {name} have left?",
        "A bakery must make {a} rolls and has made {b}. How many more must it make?",
    ),
    "*": (
        "{name} has {b} bags with {a} {things} in each. How many {things} does {name} have?",
        "{name} owns {b} tins, and every tin holds {a} {things}. How many {things} is that?",
        "Each of {b} drawers holds {a} {things}. How many are there in total?",
        "A stall gets {b} deliveries of {a} {things} each. How many does it get?",
        "{b} children collect {a} {things} each. How many do they collect?",
        "A shop sells {a} {things} a day. How many does it sell in {b} days?",
        "There are {a} {things} in a jar. How many are in {b} such jars?",
        "A school orders {b} packs with {a} {things} per pack. How many {things} does it order?",
        "{name} gives {a} {things} to each of {b} friends. How many does {name} give?",
        "{name} lays out {b} rows of {a} {things}. How many are laid out?",
        "A train has {b} coaches with {a} seats each. How many seats are on the train?",
        "{name} walks {b} laps of {a} metres. How far does {name} walk?",
        "A library has {b} shelves with {a} books on each. How many books does it have?",
        "{name} reads {b} books of {a} pages each. How many pages is that in all?",
        "{name} earns {a} dollars a week for {b} weeks. How much does {name} earn?",
        "A farm has {b} fields, each with {a} sheep. How many sheep does it keep?",
        "{name} has {a} {things}. {other} has {b} times as many. How many does {other} have?",
        "There are {b} piles of {a} {things}. How many {things} are there?",
        "A team scored {a} points in each of {b} games. What is its total score?",
        "A pump moves {a} litres every hour. How many litres does it move in {b} hours?",
        "A desk costs {a} dollars. How much do {b} desks cost?",
        "A machine makes {a} {things} per minute and runs for {b} minutes. How many does it make?",
        "A club has {a} members who each pay {b} dollars. How much do they pay?",
        "{name} fills {b} boxes, putting {a} {things} in every box. How many are in the boxes?",
        "A park has {b} groves of {a} trees. How many trees are there altogether?",
        "{b} workers each pack {a} {things}. How many do they pack?",
        "A hall hosts {b} parties with {a} guests at each. How many guests come?",
        "There are {b} flocks, and each flock has {a} birds. How many birds are there?",
        "{name} picks {a} plums from each of {b} trees. How many plums does {name} pick?",
        "A bakery makes {b} batches with {a} rolls per batch. How many rolls does it make?",
    ),
    "/": (
        "{name} splits {a} {things} equally into {b} bags. How many {things} are in each bag?",
        "{name} spreads {a} {things} evenly over {b} tins. How many does each tin hold?",
        "{a} {things} are divided among {b} drawers. How many go in each drawer?",
        "A stall got {a} {things} in {b} equal deliveries. How many came in each delivery?",
        "{a} {things} are shared equally by {b} children. How many does each child get?",
        "A shop sold {a} {things} in {b} days. How many did it sell per day?",
        "There are {a} {things}, and a jar holds {b}. How many jars are needed?",
        "A school sorts {a} {things} into packs of {b}. How many packs does it make?",
        "{name} deals {a} {things} out evenly to {b} friends. How many does each friend get?",
        "{name} arranges {a} {things} in {b} equal rows. How many are in a row?",
        "A train has {a} seats in {b} equal coaches. How many seats are in one coach?",
        "A rope of {a} metres is cut into {b} equal pieces. How long is each piece?",
        "A library puts {a} books evenly on {b} shelves. How many books are on each shelf?",
        "{name} reads {a} pages in {b} days, the same number daily. How many pages a day is that?",
        "{name} earns {a} dollars in {b} hours. How much does {name} earn per hour?",
        "A farm divides {a} sheep equally between {b} fields. How many sheep are in each field?",
        "{name} has {a} {things} and makes groups of {b}. How many groups are there?",
        "{a} {things} are put into {b} piles of the same size. How big is each pile?",
        "A team scored {a} points over {b} games. What is its average per game?",
        "{a} litres are poured equally into {b} tanks. How many litres are in each tank?",
        "{name} pays {a} dollars for {b} chairs. How much does one chair cost?",
        "{name} has {a} {things} to bundle, {b} to a bundle. How many bundles will there be?",
        "A club splits its {a} members into teams of {b}. How many teams does it have?",
        "{name} packs {a} {things} with {b} in every box. How many boxes does {name} fill?",
        "A park plants {a} trees in {b} equal groves. How many trees are in each grove?",
        "{a} {things} are handed out equally to {b} workers. How many does each worker get?",
        "{a} guests sit at tables of {b}. How many tables do they use?",
        "{a} birds form {b} flocks of equal size. How many birds are in each flock?",
        "{name} shares {a} plums among {b} baskets. How many plums go in each basket?",
        "A bakery makes {a} rolls in batches of {b}. How many batches does it make?",
    ),
}


def wordings_of(split: Split, operation: str) -> list[str]:
    dealt = zip(WORDINGS[operation], cycle(_DEAL))
    return [wording for wording, owner in dealt if owner == split]


def generate(split: Split, seed: int) -> Iterator[Json]:
    """An endless stream in which the operations, and then their wordings, take turns."""
    rng = random.Random(seed)
    wordings = {operation: cycle(wordings_of(split, operation)) for operation in WORDINGS}
    for operation in cycle(WORDINGS):
        small = rng.randint(12, 99)
        large = small * rng.randint(11, 60) if operation == "/" else rng.randint(101, 999)
        answers = {"+": large + small, "-": large - small, "*": large * small, "/": large // small}
        name, other = rng.sample(NAMES, 2)
        question = next(wordings[operation]).format(
            a=large, b=small, name=name, other=other, things=rng.choice(THINGS)
        )
        yield {"question": question, "answer": answers[operation], "operation": operation}
