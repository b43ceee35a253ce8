"""Common English words, for made-up text. After a space, each is one token in the usual vocabularies."""

_WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what all were
    when we there can an your which their said if do will each about how up out them then she many some so
    these would other into has more her two like him see time could no make than first been its who now
    people my made over did down only way find use may water long little very after called just where most
    know get through back much before go good new write our used me man too any day same right look think
    also around another came come work three word must because does part even place well such here take why
    help put different away again off went old number great tell men say small every found still between name
"""
WORDS = tuple(_WORDS.split())
