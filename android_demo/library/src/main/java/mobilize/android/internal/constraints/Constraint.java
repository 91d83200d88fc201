package mobilize.android.internal.constraints;

import java.util.Map;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.base.Shared;

/**
 * A JSON Schema or a regular expression that a reply is held to. LLGuidance, inside LiteRT-LM, masks the tokens as the
 * model writes. It can't express everything, so the finished answer is checked too.
 */
public abstract class Constraint {
    /** LiteRT-LM's number for the kind of constraint. */
    public final int type;
    /** How many grammars it has. The runtime may refuse one, and take the next. */
    public final int forms;

    private Constraint(String kind, int forms) {
        type = (int) Json.integer(Json.at(Shared.CONSTRAINT_TYPES, kind), 0);
        this.forms = forms;
    }

    /** {@code stop} is the stop token's text. */
    public abstract String grammar(int form, boolean byteLevel, String stop);

    /** Whether the grammar lets a reply end after this text. */
    public abstract boolean isFinished(String text);

    /** Why an answer breaks the constraint, or null if it doesn't. */
    public abstract String fault(String text);

    /** A piece of the answer as the caller gets it. */
    public String cleaned(String text) {
        return text;
    }

    public static Constraint ofRegex(String pattern) {
        Regex regex = new Regex(pattern);
        try {
            new Spelling(false).pattern(regex.pieces, false);
        } catch (Spelling.Inexpressible e) {
            throw Regex.unusable(pattern, e.getMessage());
        }
        return new Constraint("regex", 1) {
            @Override
            public String grammar(int form, boolean byteLevel, String stop) {
                return new Spelling(byteLevel).pattern(regex.pieces, false);
            }

            @Override
            public boolean isFinished(String text) {
                return regex.matches(text);
            }

            @Override
            public String fault(String text) {
                return isFinished(text) ? null : "it doesn't match";
            }
        };
    }

    public static Constraint ofSchema(String json) {
        Object parsed = json.length() > Shared.MAX_SCHEMA_CHARACTERS ? null : Json.parse(json);
        if (!(parsed instanceof Map)) {
            throw new IllegalArgumentException("A JSON Schema must be an object, such as {\"type\": \"object\"}, of at "
                    + "most " + Shared.MAX_SCHEMA_CHARACTERS + " characters.");
        }
        Validator validator = new Validator(Json.map(parsed));
        return new Constraint("json", Grammar.Detail.values().length) {
            @Override
            public String grammar(int form, boolean byteLevel, String stop) {
                return new Grammar(Json.map(parsed), new Spelling(byteLevel), stop, Grammar.Detail.values()[form])
                        .text();
            }

            @Override
            public boolean isFinished(String text) {
                try {
                    Json.parse(text);
                    return true;
                } catch (IllegalArgumentException e) {
                    return false;
                }
            }

            @Override
            public String fault(String text) {
                return isFinished(text) ? validator.fault(Json.parse(text)) : "it isn't whole JSON";
            }

            /** Escapes the control characters that LLGuidance lets through. They can only be inside a string. */
            @Override
            public String cleaned(String text) {
                StringBuilder cleaned = new StringBuilder();
                for (char letter : text.toCharArray()) {
                    String same = String.valueOf(letter);
                    cleaned.append(letter < ' ' ? Json.write(same).replace("\"", "") : same);
                }
                return cleaned.toString();
            }
        };
    }
}
