package mobilize.android.internal.base;

import java.util.Locale;

public final class Text {
    private Text() {}

    public static String withoutStart(String text, String start) {
        return text.startsWith(start) ? text.substring(start.length()) : text;
    }

    public static String withoutEnd(String text, String end) {
        return text.endsWith(end) ? text.substring(0, text.length() - end.length()) : text;
    }

    /** The text before the first {@code separator}, or all of it. */
    public static String before(String text, String separator) {
        return text.contains(separator) ? text.substring(0, text.indexOf(separator)) : text;
    }

    /** The start of a text, for an error's message. */
    public static String brief(String text) {
        return text.length() > 200 ? text.substring(0, 200) + "…" : text;
    }

    public static String of(int character) {
        return new String(Character.toChars(character));
    }

    public static String gigabytes(long bytes) {
        return String.format(Locale.ROOT, "%.2f GB", bytes / 1e9);
    }
}
