"""Arithmetic word problems in GSM8K's format. A model wrote them for these tests; none is from GSM8K."""

PROBLEMS = [
    {"question": question, "answer": answer}
    for question, answer in (
        (
            "A lighthouse has 4 flights of stairs, and each flight has 36 steps. The keeper climbs to the "
            "top 3 times a day. How many steps does she climb in a day?",
            "One climb is 4 * 36 = <<4*36=144>>144 steps.\n"
            "In a day she climbs 144 * 3 = <<144*3=432>>432 steps.\n#### 432",
        ),
        (
            "Omar buys 6 notebooks for $3 each and a pen for $5. He pays with a $50 bill. How much change "
            "does he get?",
            "The notebooks cost 6 * 3 = $<<6*3=18>>18.\nWith the pen, he spends 18 + 5 = $<<18+5=23>>23.\n"
            "His change is 50 - 23 = $<<50-23=27>>27.\n#### 27",
        ),
        (
            "A ferry carries 120 passengers. At the first island, a quarter of them get off and 14 more get "
            "on. How many passengers are on the ferry when it leaves the island?",
            "The number who get off is 120 / 4 = <<120/4=30>>30.\n"
            "That leaves 120 - 30 = <<120-30=90>>90 passengers.\n"
            "After the others get on, there are 90 + 14 = <<90+14=104>>104 passengers.\n#### 104",
        ),
        (
            "Priya reads 25 pages on each weekday and 40 pages on each day of the weekend. How many pages "
            "does she read in two weeks?",
            "On weekdays she reads 25 * 5 = <<25*5=125>>125 pages.\n"
            "On the weekend she reads 40 * 2 = <<40*2=80>>80 pages.\n"
            "In one week she reads 125 + 80 = <<125+80=205>>205 pages.\n"
            "In two weeks she reads 205 * 2 = <<205*2=410>>410 pages.\n#### 410",
        ),
        (
            "A water tank holds 900 liters. A pump adds 45 liters every minute, while a leak lets out 15 "
            "liters every minute. If the tank starts empty, how many minutes does it take to fill?",
            "Every minute the tank gains 45 - 15 = <<45-15=30>>30 liters.\n"
            "It takes 900 / 30 = <<900/30=30>>30 minutes to fill the tank.\n#### 30",
        ),
        (
            "An orchard has 8 rows of pear trees with 12 trees in each row. Each tree gives 20 pears, and a "
            "crate holds 60 pears. How many crates does the farmer need?",
            "There are 8 * 12 = <<8*12=96>>96 trees.\nThey give 96 * 20 = <<96*20=1920>>1920 pears.\n"
            "The farmer needs 1920 / 60 = <<1920/60=32>>32 crates.\n#### 32",
        ),
        (
            "Lena is 7 years older than her brother. Their aunt is three times as old as Lena. If the "
            "brother is 9 years old, how old will the aunt be in 5 years?",
            "Lena is 9 + 7 = <<9+7=16>>16 years old.\nHer aunt is 16 * 3 = <<16*3=48>>48 years old.\n"
            "In 5 years the aunt will be 48 + 5 = <<48+5=53>>53 years old.\n#### 53",
        ),
        (
            "A bicycle costs $240, and the shop takes 15% off the price. Tomas has saved $150. How much more "
            "money does he need to buy the bicycle?",
            "The discount is 240 * 0.15 = $<<240*0.15=36>>36.\n"
            "The bicycle now costs 240 - 36 = $<<240-36=204>>204.\n"
            "Tomas needs 204 - 150 = $<<204-150=54>>54 more.\n#### 54",
        ),
        (
            "A train travels at 80 kilometers per hour for 3 hours, and then at 50 kilometers per hour for 2 "
            "hours. What is its average speed for the whole trip, in kilometers per hour?",
            "The first part is 80 * 3 = <<80*3=240>>240 kilometers.\n"
            "The second part is 50 * 2 = <<50*2=100>>100 kilometers.\n"
            "The whole trip is 240 + 100 = <<240+100=340>>340 kilometers.\n"
            "Its average speed is 340 / 5 = <<340/5=68>>68 kilometers per hour.\n#### 68",
        ),
        (
            "A school choir has 54 singers. There are twice as many girls as boys. If 6 more boys join the "
            "choir, how many boys are there?",
            "For every boy there are 2 girls, so the choir has 54 / 3 = <<54/3=18>>18 boys.\n"
            "After the others join, there are 18 + 6 = <<18+6=24>>24 boys.\n#### 24",
        ),
        (
            "Mei paints fences for $18 an hour. She works 6 hours a day for 4 days, and spends $52 on paint "
            "and brushes. How much money does she have left?",
            "She works 6 * 4 = <<6*4=24>>24 hours.\nShe earns 24 * 18 = $<<24*18=432>>432.\n"
            "She has 432 - 52 = $<<432-52=380>>380 left.\n#### 380",
        ),
        (
            "A library has 1,500 books. It gives away 10% of them, and then buys 7 boxes with 35 new books "
            "in each box. How many books does the library have now?",
            "It gives away 1500 * 0.1 = <<1500*0.1=150>>150 books.\n"
            "It buys 7 * 35 = <<7*35=245>>245 books.\n"
            "Now it has 1500 - 150 + 245 = <<1500-150+245=1595>>1595 books.\n#### 1,595",
        ),
    )
]
