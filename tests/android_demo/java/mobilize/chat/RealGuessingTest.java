package mobilize.chat;

import static mobilize.chat.Screen.text;
import static org.junit.Assert.assertEquals;

import android.app.Application;
import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.annotation.Config;

/** SmolLM2-135M with and without guesses. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class RealGuessingTest {
    private static final String PASSAGE = "The harbour lights came on one by one, and the ferry slid past the pier.";

    /** The answers, with their counts of tokens. */
    private static List<String> chat(String bundle) throws Exception {
        Application app = RuntimeEnvironment.getApplication();
        Path pushed = Path.of(app.getString(R.string.pushed_folder), app.getString(R.string.bundle_name));
        Files.deleteIfExists(pushed);
        Files.createSymbolicLink(pushed, Known.bundle(bundle).toPath());
        new File(app.getNoBackupFilesDir(), "chat.json").delete();
        List<String> seen = new ArrayList<>();
        try (Screen screen = new Screen().ready()) {
            screen.send("Repeat this text exactly: " + PASSAGE, false);
            assertEquals(PASSAGE, text(screen.last(R.id.answer)));
            screen.send("In one short sentence, what is the capital of France?", false);
            for (Turn turn : screen.controller.state().turns) {
                seen.add(turn.answer() + " " + turn.stats.decodedTokens + " " + turn.stats.contextTokens);
            }
        }
        return seen;
    }

    @Test
    public void guessesChangeNeitherTheTextNorItsCount() throws Exception {
        Phone.setRam(8L << 30);
        assertEquals(chat("smol none"), chat("smol lookup"));
    }
}
