package mobilize.chat;

import android.graphics.Typeface;
import android.text.SpannableStringBuilder;
import android.text.Spanned;
import android.text.style.StyleSpan;
import android.text.style.TypefaceSpan;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Shows the Markdown that models write most: code, bold and headings. The rest reads well enough as it is. */
final class Markdown {
    static final Pattern MARKED = Pattern.compile(
            "^```[^\\n`]*\\n([\\s\\S]+?)(?:\\n```|\\z)" // a block of code, which may still be arriving
                    + "|`([^`\\n]+)`"
                    // Not the powers in 2**3 + 4**5. Android's \w would also rule out the bold in 这是**重要**的.
                    + "|(?<![0-9A-Za-z_)])\\*\\*([^ \\t\\n*][^*\\n]*)\\*\\*"
                    + "|^#{1,6} +(.+)",
            Pattern.MULTILINE);
    private static final int LAST_CODE_GROUP = 2;

    private Markdown() {}

    static CharSequence render(String text) {
        SpannableStringBuilder shown = new SpannableStringBuilder();
        Matcher match = MARKED.matcher(text);
        int done = 0;
        while (match.find()) {
            int group = 1;
            while (match.group(group) == null) {
                group++;
            }
            Object span = group <= LAST_CODE_GROUP ? new TypefaceSpan("monospace") : new StyleSpan(Typeface.BOLD);
            shown.append(text, done, match.start());
            shown.append(match.group(group), span, Spanned.SPAN_EXCLUSIVE_EXCLUSIVE);
            done = match.end();
        }
        return shown.append(text, done, text.length());
    }
}
