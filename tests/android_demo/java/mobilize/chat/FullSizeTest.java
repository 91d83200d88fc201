package mobilize.chat;

import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;

import java.nio.file.Files;
import mobilize.support.Phone;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** Like PlayTest, with a bundle of more than 2 GiB. Its weights are random, so any text will do. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class FullSizeTest {
    @Rule public final Phone phone = new Phone();

    @Test
    public void theModelIsAssembledAndAnswers() throws Exception {
        Phone.setRam(12L << 30);
        PlayTest.installPacks();
        try (Screen screen = new Screen().ready()) {
            screen.begin("Hi", false);
            assertFalse(Screen.text(screen.last(R.id.answer)).isEmpty());
        }
        double times = 1 + phone.storedBytes() / (double) Files.size(phone.file("model.litertlm"));
        System.out.println("With its packs, the model takes " + times + " times the bundle.");
        assertTrue(times + " times the bundle", times < 2.2);
    }
}
