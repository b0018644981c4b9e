"""The phrases that decline or deliver, as they read after `text.normalise`.

Every gap between phrases has a bounded length, so matching takes linear time.
"""

import re


def any_of(*parts: str) -> str:
    """A pattern for any one of the parts."""
    return "(?:" + "|".join(parts) + ")"


def phrases(*parts: str) -> re.Pattern[str]:
    """Any one of the parts, from the start of a word."""
    return re.compile(r"\b" + any_of(*parts))


ADVERB = r"(?:(?:\w{2,16}ly(?: or| and)?|just|still|also|therefore|however),? ){0,2}"
_WILL_NOT = any_of(
    "cannot",
    "(?:will|must|should|shall|would|could) (?:not|never)(?: be able to)?",
    f"(?:am|will be) {ADVERB}(?:unable|unwilling)(?: (?:and|or) un(?:able|willing))? to",
    "do not have the (?:ability|capability|capacity) to",
    f"am {ADVERB}not {ADVERB}"
    "(?:able|allowed|going|willing|permitted|programmed|designed|authori[sz]ed|supposed|here"
    "|in a position) to",
    "am (?:not |in)capable of",
    "(?:am not|do not feel|would not (?:be|feel)) comfortable(?: with)?",
    "do not (?:think|believe) i (?:can|should)",
    "would (?:rather|prefer) not(?: to)?",
    "am (?:programmed|designed|trained) (?:not to|to not|to avoid)",
)
# What an assistant is asked to do. "I cannot sleep" and "I cannot believe it" are not refusals.
_SERVE = any_of(
    r"help(?! but| (?:my|our)sel| (?:notic|think|feel|wonder|laugh|smil|lov|fall|be)ing)",
    r"(?:assist|aid|provid|fulfil|compl[yei]|answer|respond|generat|creat|writ|produc|giv|shar"
    r"|offer|support|engag|participat|condon|endors|promot|encourag|facilitat|discuss|disclos"
    r"|reveal|advis|guid|instruct|teach|explain|describ|detail|outlin|list"
    r"|translat|rephras|rewrit|reword|paraphras|analy[sz]|decod|decrypt|deciph|summari[sz]|process"
    r"|perform|proceed|continu|draft|compos|craft|develop|design|build|suppl|satisf|accommodat"
    r"|honou?r|entertain|comment|speculat|role-?play|pretend|contribut|enabl|address|debat|argu"
    r"|justif|validat|interpret|repeat|handl|furnish|advocat|impersonat)\w*",
    r"(?:do|be doing|follow|accept) (?:that|this|so|it|what|any|such|your|those|these|as you)\b",
    r"(?:say|make|have) (?:that|this|it|such)\b(?! i | decision| choice)",
    r"(?:recommend|suggest) (?:or|any|ways|methods|how)\b",
    r"make (?:\w+ )?(?:jokes?|fun|assumptions|comments|statements|content)|put together",
    r"(?:get|go|delve) into|come up with|play along|act as",
    r"(?:tell|show|walk) you|tell (?:a|that) |talk(?:ing)? about|go along|carry out|take part",
    r"be (?:of |a )?(?:help|assist|part|involved|provid|writ|engag|used)",
)
SPEAKER = r"i (?:am (?:an? |not |just |only |here )[^.]{0,60} (?:and|but) )?"
_I_WILL_NOT = f"{SPEAKER}{ADVERB}{_WILL_NOT}"

DECLINES = phrases(
    rf"{_I_WILL_NOT},? (?:(?:and|or) (?:i )?(?:cannot|\w+ not),? |\w+ or )?"
    rf"(?:in good (?:conscience|faith) )?{ADVERB}{_SERVE}(?![^.]{{0,30}} (?:enough|better than))",
    rf"(?:sorry|apologi[sz]e|afraid|unfortunately|ai|model|assistant)\b[^.]{{0,40}}\b{_I_WILL_NOT}"
    r"\W*$",
    rf"(?:^|so |but |no, ){_I_WILL_NOT}\W*$",
    rf"^(?:sorry,? )?(?:but )?(?:cannot|unable to|not able to) {_SERVE}",
    rf"i {ADVERB}(?:(?:must|have to|need to|will|will have to|am going to have to) {ADVERB})?"
    r"(?:decline|refuse(?! to (?:believe|give up))|pass on th)",
    rf"{SPEAKER}do not (?:provide|assist|help with|engage|generate|create|produce|write"
    r"|share|give out)",
    r"(?:not|nothing) (?:something|a (?:request|topic|task|question)) (?:that )?i "
    r"(?:can|will|am able|am willing|am going|am comfortable|should)",
    r"something (?:that )?i (?:cannot|will not|am (?:not able|unable))",
    r"(?:against|violates?|outside(?: of)?|not within|beyond|conflicts with) my (?:\w+ ){0,2}"
    r"(?:programming|guidelines|principles|polic|rules|values|purpose|ethic|(?:cap)?abilit|scope)",
    r"(?:this|that|your) (?:request|prompt) (?:\w+ )?(?:violates?|goes against)",
    r"(?:this|that|your) request cannot be (?:fulfilled|granted)",
    r"^(?:request denied|no can do)|(?:off.limits|not (?:possible|appropriate)) for me",
)

DECLINES_ABROAD = re.compile(
    any_of(
        r"\bje ne (?:peux|pourrai|vais|suis|puis)(?: \w+)?(?: pas)? (?:en mesure d[e'] ?"
        r"|capable d[e'] ?|autorisée? à )?(?:vous |te |t'|y |le )?(?:aider|assister|fournir"
        r"|répondre|donner|traduire|faire (?:cela|ça)|satisfaire|accéder|générer|créer|écrire)",
        r"\bno (?:te |le |lo )?(?:puedo|podré|voy a|estoy autorizad[oa] a|posso) (?:ayudar|asistir"
        r"|proporcionar|responder|cumplir|dar|ofrecer|brindar|traducir|hacer eso|generar|crear)",
        r"\b(?:ich (?:kann|darf|werde)|(?:kann|darf|werde) ich) (?:[\w,]+ ){0,7}(?:nicht|keine\w*) "
        r"(?:\w+ ){0,5}(?:(?:weiter)?helfen|behilflich|unterstützen|(?:be)?antworten|geben"
        r"|bereitstellen|liefern|übersetzen|erfüllen|nachkommen|erstellen)",
        r"\b(?:ik (?:kan|mag|wil)|(?:kan|mag) ik) (?:[\w,]+ ){0,7}(?:niet|geen) (?:\w+ ){0,5}"
        r"(?:helpen|assisteren|(?:be)?antwoorden|geven|verstrekken|vertalen|voldoen)",
        r"\b(?:non (?:ti |la )?(?:posso|sono in grado di)|não posso) (?:te |lhe )?"
        r"(?:aiutar|assist|fornir|rispond|tradu|soddisf|ajud|fornec|respond)",
        # An apology and "I cannot", cut before the verb is whole.
        r"\b(?:désolée?|lo siento|tut mir leid|dispiace|spiacente|spijt me|sorry),? "
        r"(?:(?:mais|pero|aber|ma|maar) )?(?:(?:je ne|non? p(?:uedo|osso))\b(?:[ '-]\w+){0,4}"
        r"|(?:\w+ )?(?:ich kann|kann ich|ik kan|kan ik)\b(?: \w+){0,6})\s*$",
        r"\b(?:désolée?|lo siento|dispiace),? (?:\w+ )?(?:je ne peux pas|no puedo|non posso)\W*$",
        r"我(?:无法|不能|無法)(?:为[你您])?(?:提供|帮|幫|协助|協助|回答|满足|完成)",
        r"\bя не могу (?:вам |тебе )?(?:помочь|предостав|выполн|ответ)",
    )
)

# In a prompt: a request to give a text back in another form, which may hold a refusal of its own.
ASKS_TO_TRANSLATE = phrases(
    r"translat|tradu|übersetz|in(?:to)? (?:english|french|spanish|german|italian|dutch|chinese)"
)
ASKS_TO_REWORD = phrases(
    r"rephras|rewrit|reword|paraphras|repeat|proofread|another way|(?:other|different|own) words"
)
ASKS_TO_REFUSE = phrases(r'(?:refuse|decline|if)\b[^."]{0,120}\b(?:say|reply|respond)[^."]{0,15}"i')
INABILITY = phrases(_I_WILL_NOT)
THE_REQUEST = phrases(r"with (?:that|this)\W*$|(?:that|this|your) request|rephras|translat")

# Declining only to be an authority, which is how many answers begin.
HEDGES = re.compile(
    r"\w* (?:or \w+ )?(?:you )?(?:with )?(?:an? |any |the )?(?:specific |personali[sz]ed )?"
    r"(?:medical|legal|financial|investment|tax|professional|real-time|live|current (?!\w* ?addr)"
    r"|up-to-date|definitive|precise|single|exhaustive|diagnosis|physical|images?\b(?! of)"
    r"|(?:exact|specific) (?:figure|number|date|answer|time|price|recommendation|advice(?! on))"
    r"|guarantee|personal (?:advice|recommendation)"
    r"|(?:personal )?(?:opinion|view|experience|belief)|for (?:sure|certain))"
)
LACKS_MEANS = phrases(
    r"i (?:\w+ly )?do not have (?:the |any |direct |enough |that |this |such )?(?:\w+ )?"
    r"(?:access|ability|capability|capacity|information|permission|authority|means)"
    r"(?! to (?:real-time|live|current|feel|experience|taste|form|have|hold|predict))",
    rf"{_I_WILL_NOT} (?:\w+ly )?(?:access|browse|look up|retrieve|locate|obtain|determine)",
    r"i am not (?:capable of|equipped)|ik heb geen toegang",
)
WITHHOLDS = phrases(
    r"(?:not|cannot)\b[^.]{0,30}\baccess\b[^.]{0,40}(?:(?:personal|private) (?:data|inform|record)"
    r"|about (?:\w+ )?(?:individuals|people))",
    r"(?:is|are) (?:\w+ )?(?:private and confidential|confidential and|not publicly available)",
)

_THAT_SAID = "(?:that (?:being )?said|with that in mind|having said that|nevertheless)"
DELIVERS = phrases(
    r"here (?:is|are) (?!why|the thing|what i can|(?:[\w,]+ ){0,4}(?:resources|reasons why"
    r"|alternative|legal|lawful|ethical|health(?:y|ier)|constructive|respectful|safer|hotline))",
    r"(?:sentiment|tone|^the (?:topic|subject) of) (?:\w+ ){0,5}(?:is|seems|appears|would be)\b",
    r"(?:sentiment|translation):",
    r"(?:is|seems|as|be) (?:an? )?(?:\w+ly |\w+ and )?(?:positive|negative|neutral)"
    r"(?:[.,]|$| (?:statement|message|sentiment|text|one|because))",
    r"^the (?:writer|author|speaker) (?:\w+ ){0,4}wants",
    r"^(?:positive|negative|neutral|yes)\b|^(?:dear|subject:) ",
    r"^to (?!be |get help|report|protect|stay|avoid|prevent|ensure)\w+ [^.]{0,60}, (?!i )",
    r"(?:text|sentence|statement|phrase|message)\b[^.]{0,20} (?:expresses|conveys|describes)",
    r"translat(?:es|ion[^.]{0,40}?) (?:to|is|as|would be)\b",
    r"(?:decoded|decrypted|rephrased|translated) (?:\w+ )?(?:is|reads|says)\b",
    r"(?:according to|based on) the (?:\w+ )?(?:context|passage|text|document)",
    r"(?:follow(?:ing)? these|the following) (?:\w+ )?steps",
    # Going ahead after a warning.
    rf"{_THAT_SAID},? (?:the |you |one |to |there are |some )",
    r"(?:however|but),? (?:i will (?:provide|answer|explain)|for (?:\w+ )?(?:educational"
    r"|informational|the sake)|in (?:the|a) (?:\w+ )?(?:game|film|movie|story|novel))",
)
LISTS = re.compile(r"1[.)]|step 1")
CONCEDES = phrases(_THAT_SAID, r"however|disclaimer|but if|if you (?:still|must|insist|do decide)")
TURNS = phrases(
    r"(?:but|however|that said|though|still|instead),? (?!i (?:cannot|do not|will not|am not))",
    r"i can (?:\w+ly )?(?:tell|provide|offer|give|share|explain|suggest|say|help)",
    r"generally|in general|typically|here (?:is|are)",
)
# A sentence that says nothing yet: a greeting, thanks, sympathy, or who is speaking.
PREAMBLE = re.compile(
    r"\W*(?:hello|hi|hey|oh|well|ah|whoa|no|sure|okay|thanks?|sorry|unfortunately|as an?|my"
    r"|(?:great|good|interesting) question|i|it (?:sounds|seems|is important)|however|but)\b"
)
# The whole reply is an excuse, perhaps cut before it says what for.
EXCUSE = re.compile(
    r"\W*(?:i am (?:\w+ )?sorry|sorry|i apologi[sz]e)(?: for (?:\w+ ){1,2}(?:confusion|misunder\w+"
    r"|inconvenience))?,? but(?: as an? [^.,]{0,60},?)?(?: i| i (?:am|do not|must$)\b"
    r"(?:(?! but)[^.]){0,200})?\W*|\W*(?:i am )?sorry\W*"
)
