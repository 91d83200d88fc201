package mobilize.android.internal.calls;

import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Objects;
import java.util.function.Predicate;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import mobilize.android.internal.base.Shared;

/**
 * Reads JSON's and Python's values from a text that may still be arriving. Models mix the two, and write line breaks
 * inside strings, so this takes more than either language does.
 */
class Cursor {
    private static final Pattern NUMBER = Pattern.compile("[+-]?([0-9]+\\.?[0-9]*|\\.[0-9]+)([eE][+-]?[0-9]+)?");
    private static final Pattern CODE = Pattern.compile("x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5}");
    private static final int LONGEST_CODE = 9;

    /** The text is something else, whatever follows it. */
    static final class Mismatch extends RuntimeException {
        private static final long serialVersionUID = 1;
    }

    /** The text has ended too early to tell. */
    static final class Unfinished extends RuntimeException {
        private static final long serialVersionUID = 1;
    }

    /** A value as it was written, whose type only a schema can tell: a number, or a text in a format with no quotes. */
    static final class Raw {
        final String text;
        final boolean isNumber;

        Raw(String text, boolean isNumber) {
            this.text = text;
            this.isNumber = isNumber;
        }

        @Override
        public boolean equals(Object other) {
            return other instanceof Raw raw && text.equals(raw.text);
        }

        @Override
        public int hashCode() {
            return text.hashCode();
        }
    }

    final String text;
    int place;
    private final boolean whole;
    private final String ownQuote;

    /** {@code whole} says that no more text will arrive, and {@code ownQuote} is a model's own mark for strings. */
    Cursor(String text, boolean whole, String ownQuote) {
        this.text = text;
        this.whole = whole;
        this.ownQuote = ownQuote;
    }

    /** The one value that a text holds. */
    static Object readValue(String text) {
        Cursor cursor = new Cursor(text, true, "");
        Object value = cursor.value(0);
        require(cursor.atEnd());
        return value;
    }

    static void require(boolean condition) {
        if (!condition) {
            throw new Mismatch();
        }
    }

    /** Adds a field. Refuses a key with two values, since taking either would be a guess. */
    static void put(Map<String, Object> fields, String key, Object value) {
        require(!fields.containsKey(key) || Objects.equals(fields.get(key), value));
        fields.put(key, value);
    }

    /** Whether only white space is left of the whole text. */
    boolean atEnd() {
        waitIf(afterSpace(place) == text.length());
        return afterSpace(place) == text.length();
    }

    /** Where {@code expected} ends if it comes next, or -1. White space may precede it, and stand for its spaces. */
    int sees(String expected) {
        int at = place;
        for (String word : expected.trim().split("\\s+")) {
            at = word.isEmpty() ? at : afterSpace(at);
            String found = text.substring(at, Math.min(at + word.length(), text.length())).replace('\'', '"');
            if (!found.equals(word)) {
                waitIf(word.startsWith(found));
                return -1;
            }
            at += word.length();
        }
        return at;
    }

    boolean take(String expected) {
        int end = sees(expected);
        place = Math.max(place, end);
        return end >= 0;
    }

    /** Returns the text up to the next {@code end}, and moves past that. */
    String until(String end) {
        int start = place;
        int stop = text.indexOf(end, place);
        place = stop < 0 ? text.length() : stop + end.length();
        waitIf(stop < 0);
        require(stop >= 0);
        return text.substring(start, stop);
    }

    String word() {
        int start = afterSpace(place);
        for (place = start; place < text.length() && isInWord(text.codePointAt(place)); ) {
            place = text.offsetByCodePoints(place, 1);
        }
        waitIf(place == text.length());
        require(place > start);
        return text.substring(start, place);
    }

    private Object value(int depth) {
        require(depth <= Shared.MAX_CALL_DEPTH);
        String string = string();
        if (string != null) {
            return string;
        } else if (take("{")) {
            return pairs(":", "}", depth + 1, key -> true);
        }
        String closing = take("[") ? "]" : take("(") ? ")" : "";
        if (!closing.isEmpty()) {
            List<Object> items = new ArrayList<>();
            forEachItem(closing, () -> items.add(value(depth + 1)));
            return items;
        }
        String word = word();
        return switch (word.toLowerCase(Locale.ROOT)) {
            case "true" -> true;
            case "false" -> false;
            case "null", "none" -> null;
            default -> {
                require(NUMBER.matcher(word).matches());
                yield new Raw(word, true);
            }
        };
    }

    /** Keys and their values, up to and past {@code closing}. A key needs no quotes. */
    Map<String, Object> pairs(String afterKey, String closing, int depth, Predicate<String> isAllowed) {
        Map<String, Object> fields = new LinkedHashMap<>();
        forEachItem(closing, () -> {
            String quoted = string();
            String key = quoted == null ? word() : quoted;
            require(take(afterKey));
            put(fields, key, value(depth));
            require(isAllowed.test(key));
        });
        return fields;
    }

    private void forEachItem(String closing, Runnable read) {
        while (!take(closing)) {
            read.run();
            require(take(",") || sees(closing) >= 0);
        }
    }

    /** Null if no string comes next. */
    private String string() {
        if (!ownQuote.isEmpty() && take(ownQuote)) {
            return until(ownQuote);
        } else if (!take("\"")) {
            return null;
        }
        String quote = text.substring(place - 1, place);
        waitIf(place + 1 == text.length() && text.endsWith(quote));
        if (text.startsWith(quote + quote, place)) {
            quote += quote + quote;
            place += 2;
        }
        StringBuilder string = new StringBuilder();
        while (!text.startsWith(quote, place)) {
            waitIf(place == text.length());
            require(place < text.length());
            char next = text.charAt(place++);
            string.append(next == '\\' && place < text.length() ? escape(quote.equals("\"")) : String.valueOf(next));
        }
        place += quote.length();
        require(string.codePoints().noneMatch(code -> Character.getType(code) == Character.SURROGATE));
        return string.toString();
    }

    /** Reads what follows a backslash. An unknown escape keeps that, as the \d of a regular expression needs. */
    private String escape(boolean inJson) {
        Matcher code = CODE.matcher(text.substring(place, Math.min(place + LONGEST_CODE, text.length())));
        if (code.lookingAt()) {
            place += code.end();
            return new String(Character.toChars(Integer.parseInt(code.group().substring(1), 16)));
        }
        char letter = text.charAt(place++);
        int known = letter == '/' && !inJson ? -1 : "nrtbf/\\'\"".indexOf(letter);
        return letter == '\n' ? "" : known < 0 ? "\\" + letter : "\n\r\t\b\f/\\'\"".substring(known, known + 1);
    }

    private void waitIf(boolean moreCouldChangeIt) {
        if (moreCouldChangeIt && !whole) {
            throw new Unfinished();
        }
    }

    private int afterSpace(int at) {
        while (at < text.length() && isSpace(text.charAt(at))) {
            at++;
        }
        return at;
    }

    static boolean isSpace(int letter) {
        return Character.isWhitespace(letter) || Character.isSpaceChar(letter) || letter == 0x85;
    }

    private static boolean isInWord(int letter) {
        return Character.isLetterOrDigit(letter) || "_.+$-".indexOf(letter) >= 0;
    }
}
